"""docs/add-a-reward.md works as written: its function is saved, tried and trained with."""

import runpy

import pytest

from tests.harness import read_jsonl
from tests.manual import assert_printed_as_quoted, code_blocks, run_block


def test_the_pages_reward_is_tried_and_trained_with(tmp_path):
    preview, function, try_it, train = code_blocks("add-a-reward.md")

    assert_printed_as_quoted(preview, run_block(preview, tmp_path))
    reward_file = tmp_path / "my_rewards.py"
    reward_file.write_text(function.code)
    assert_printed_as_quoted(try_it, run_block(try_it, tmp_path))
    run_block(train, tmp_path)

    before_training, *steps = read_jsonl(tmp_path / "trial/metrics.jsonl")
    assert "val/rewards/closeness" in before_training
    assert len(steps) == 2
    for step in steps:
        assert step["rewards/closeness"] > 0
        assert step["reward/failures"] == 0
        assert step["reward/groups_without_signal"] < 1
        assert step["train/grad_norm"] > 0
        weighted_sum = step["rewards/last_word"] + 0.5 * step["rewards/closeness"]
        assert step["reward/mean"] == pytest.approx(weighted_sum)

    closeness = runpy.run_path(str(reward_file))["closeness"]
    saved = read_jsonl(tmp_path / "trial/completions/train-step-000001.jsonl")
    assert any(record["rewards/closeness"] for record in saved)
    for record in saved:
        completion = [{"role": "assistant", "content": record["completion"]}]
        assert [record["rewards/closeness"]] == closeness([completion], [record["answer"]])

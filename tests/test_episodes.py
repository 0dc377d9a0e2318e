"""Episodes through the command line, replayed on the same trajectories in plain torch."""

from functools import partial

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests import calling_model, reference, tools
from tests.calling_model import recorded_steps
from tests.harness import layout, read_jsonl

TOOLS = [f"algorithm.tools=[{tools.__file__}:add,{tools.__file__}:chatter]"]
ENVIRONMENT = [
    f"algorithm.tools=[{tools.__file__}:chatter]",
    f"algorithm.environment={tools.__file__}:Counter",
]


def assert_equals_plain_torch(run, folder, steps):
    model, tokenizer = reference.load(folder), AutoTokenizer.from_pretrained(folder)
    history = reference.train(model, steps, 1e-3, partial(calling_model.plain_loss, tokenizer))
    got = [(row["train/loss"], row["train/grad_norm"]) for row in run.steps]
    np.testing.assert_allclose(got, history, rtol=1e-4, atol=1e-6)
    trained = reference.load(run.run_dir / "hf")
    reference.assert_same_tensors(trained.state_dict(), model.state_dict())
    assert max(row["train/logprob_gap"] for row in run.steps) < 1e-4


@pytest.mark.parametrize(
    ("code", "settings"),
    [(TOOLS, "tp=2 pp=2"), (ENVIRONMENT, "pp=2 vpp=2 cp=2")],
    ids=["tools", "environment"],
)
def test_updates_equal_plain_torch(train, caller, tmp_path, device, code, settings):
    options = [*calling_model.overrides(caller, tmp_path), *code, f"device={device}"]
    run = train(*options, *layout(settings))
    steps = recorded_steps(tmp_path)
    assert [[len(group) for group in step.values()] for step in steps] == [[4, 4]] * 3
    assert_equals_plain_torch(run, caller, steps)

    all_turns = set()
    for row, step in zip(run.steps, steps, strict=True):
        episodes = [episode for group in step.values() for episode in group]
        turns = [[one["role"] for one in each["messages"]].count("assistant") for each in episodes]
        assert row["rollout/turns_mean"] == np.mean(turns)
        assert row["rollout/turns_max"] == max(turns)
        shown = read_jsonl(run.run_dir / f"completions/train-step-{row['step']:06}.jsonl")
        assert [one["transcript"] for one in shown] == [one["messages"] for one in episodes]
        assert row["tools/calls"] == sum(one["tool_calls"] for one in shown)
        assert row["tools/failures"] == sum(one["tool_failures"] for one in shown)
        all_turns.update(turns)
    assert all_turns == {1, 2, 3}
    if code is ENVIRONMENT:
        assert len({one["prompt"][0]["content"] for one in steps[0][1]}) > 1
        totals = [one["total"] for step in steps for group in step.values() for one in group]
        logged = [row["rewards/Counter"] for row in run.steps]
        assert np.mean(logged) == pytest.approx(np.mean(totals) / 10) and any(totals)

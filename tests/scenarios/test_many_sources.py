"""A mixture of hundreds of sources, where a process may open only a few files."""

import resource

import pytest

from tests import harness, reference


def _allow_few_open_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


def test_three_hundred_sources_train_like_one_file_of_their_rows(train, tmp_path):
    rows = reference.make_rows([3 + number % 7 for number in range(300)])
    for number, row in enumerate(rows):
        harness.write_jsonl(tmp_path / f"{number}.jsonl", [row])
    harness.write_jsonl(tmp_path / "all.jsonl", rows)
    sources = ",".join(f"{number}.jsonl" for number in range(300))
    many = train(
        f"data.train=[{sources}]", "trainer.batch_size=100", prepare=_allow_few_open_files
    ).steps
    one = train("data.train=all.jsonl", "trainer.batch_size=100", "run_dir=one").steps
    assert len(many) == 3
    assert [row["train/loss"] for row in many] == pytest.approx([row["train/loss"] for row in one])

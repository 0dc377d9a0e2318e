"""Every task works with a user's own algorithm, whose file is run only if the user has named it."""

import json
from itertools import chain

from tests import harness
from tests.harness import read_jsonl, write_jsonl

ALGORITHM = """
from dataclasses import dataclass
from pathlib import Path

from nemo_like.algorithms.api import Validation
from nemo_like.algorithms.sft import Sft, SftConfig

Path(__file__).with_name("imported").touch()

@dataclass(frozen=True, kw_only=True)
class MarkedConfig(SftConfig):
    mark: float

class Marked(Sft):
    Config = MarkedConfig

    def validate(self, dataset, step, models):
        metrics = super().validate(dataset, step, models).metrics
        return Validation(metrics | {"val/mark": self.config.mark})
"""
MARKED = ["algorithm=marked.py:Marked", "algorithm.mark=7"]


def test_it_resumes_exports_and_evaluates(train, tmp_path):
    source, imported = tmp_path / "marked.py", tmp_path / "imported"
    source.write_text(ALGORITHM)
    train(*MARKED, "trainer.stop_after=1")
    assert "algorithm.name=sft is not the algorithm" in train(status=2).output
    source.write_text(ALGORITHM + "# An edit.\n")
    assert "Changed the code of the algorithm marked.py:Marked" in train(*MARKED).output

    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()

    def run(*overrides, status=0):
        return harness.start(elsewhere, "run_dir=../run", *overrides).finish(status).output

    def mark():
        return read_jsonl(tmp_path / "run/eval-step-000003/metrics.jsonl")[0].get("val/mark")

    imported.unlink()
    run("task=export", "export.dir=copy")
    assert (elsewhere / "copy/config.json").exists()
    stranger = ["task=eval", "cache_dir=other-cache"]
    assert "If you trust it, add algorithm=marked.py:Marked" in run(*stranger, status=2)
    run(*stranger, "algorithm=sft")
    assert mark() is None and not imported.exists()

    run("task=eval")
    assert mark() == 7
    run(*stranger, "algorithm=../marked.py:Marked", "algorithm.mark=8")
    assert mark() == 8


def test_editing_it_starts_the_comparison_for_the_best_step_again(train, tmp_path):
    source = tmp_path / "marked.py"
    source.write_text(ALGORITHM)
    options = [*MARKED, "checkpoint.best=val/loss", "data.validation=${data.train}"]
    train(*options, "trainer.stop_after=1")
    assert "starts again" not in train(*options, "trainer.stop_after=2").output
    source.write_text(ALGORITHM + "# An edit.\n")
    assert "checkpoint.best starts again" in train(*options).output


def test_one_that_samples_pairs_is_planned_previewed_and_evaluated(train, tmp_path):
    rows = write_jsonl(tmp_path / "prompts.jsonl", [{"input_ids": [5] * 30}, {"input_ids": [6]}])
    (tmp_path / "judge.py").write_text("def one(completions, **_): return [1] * len(completions)")
    algorithm = f"algorithm={harness.ROOT}/examples/online_dpo.py:OnlineDpo"
    options = [algorithm, f"data.train={rows}", "algorithm.max_new_tokens=10"]
    options += ["algorithm.rewards=[judge.py:one]"]
    assert "Use packing.max_tokens=80 or more" in train(*options, status=2).output
    options += ["packing.max_tokens=80"]
    assert "the model continues from its end" in train(*options, "task=preview").output
    train(*options, "task=plan")
    [[microbatches]] = json.loads((tmp_path / "run/plan.json").read_text())["steps"]
    assert sorted(chain.from_iterable(microbatches)) == [11] * 8 + [40] * 8

    train(*options)
    evaluate = [tmp_path / "run", "task=eval", "run_dir=."]
    refusal = harness.start(*evaluate, algorithm, "cache_dir=other-cache").finish(2).output
    assert f"add {algorithm} 'algorithm.rewards=[judge.py:one]'" in refusal
    assert "val/reward  1.0000" in harness.start(*evaluate).finish().output

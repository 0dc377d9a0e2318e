"""Whole jobs of distillation: their teachers' tokens, resuming, evaluating, planning, verifying."""

import json
import shutil

import pytest

from nemo_like.config.fields import settings
from nemo_like.models.tiny import byte_tokenizer
from nemo_like.runtime.run_state import RunState
from nemo_like.training.run_settings import for_evaluation, for_resume
from tests import harness, reference
from tests.harness import layout, read_jsonl, write_jsonl
from tests.runs import SCHEDULE, weights
from tests.test_grpo import PROMPTS


@pytest.fixture(scope="module", params=["off-policy", "on-policy"])
def job(request, distill, rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    if request.param == "off-policy":
        return [*distill, f"data.validation={write_jsonl(folder / 'rows.jsonl', rows[:5])}"]
    prompts = write_jsonl(folder / "rows.jsonl", [{"input_ids": prompt} for prompt in PROMPTS])
    options = ["algorithm.on_policy=true", "algorithm.max_new_tokens=6"]
    return [*distill, *options, f"data.train={prompts}", f"data.validation={prompts}"]


def test_a_resume_and_an_eval_in_other_layouts_change_nothing(train, job):
    whole = train(*job, *SCHEDULE, "run_dir=whole")
    assert whole.metrics[-1]["val/loss"] < 0.9 * whole.metrics[0]["val/loss"]
    train(*job, *SCHEDULE, "trainer.stop_after=2", *layout("tp=2 dp=2"))
    run = train(*job, *SCHEDULE, *layout("pp=2 cp=2"))
    expected = [(row["train/loss"], row["train/grad_norm"]) for row in whole.steps]
    reference.assert_same_history(run.steps, expected)
    reference.assert_same_tensors(weights(run.run_dir / "hf"), weights(whole.run_dir / "hf"))

    harness.start(run.run_dir.parent, "task=eval", "run_dir=run", "logger=none").finish()
    [row] = read_jsonl(run.run_dir / "eval-step-000009/metrics.jsonl")
    assert row["val/loss"] == pytest.approx(whole.metrics[-1]["val/loss"], rel=1e-4)


def test_eval_of_a_model_equals_plain_torch(train, distill, model_dir, teacher_dir, rows):
    options = ["algorithm.divergence=reverse", "algorithm.temperature=2", *layout("tp=2 cp=2")]
    [row] = train(*distill, "task=eval", *options).metrics
    teacher, student = reference.load(teacher_dir), reference.load(model_dir)
    expected = reference.distill_loss(teacher, student, rows, "reverse", 2).item()
    assert row["val/loss"] == pytest.approx(expected, rel=1e-4)


def test_verify_passes(train, job):
    output = train(*job, "task=verify", *layout("pp=2")).output
    assert output.count(" in model.") == 3 and "Verified" in output


@pytest.mark.gpu
def test_verify_passes_with_a_gpus_fast_kernels(train, distill, cuda):
    output = train(*distill, "task=verify", "device=cuda", "precision=bf16", "parallel.dp=1").output
    assert "Verified" in output and "divergence" not in output  # A kernel that fails is named.


def test_a_resume_and_an_eval_notice_another_teacher(train, teacher_dir, rows, tmp_path):
    teacher = shutil.copytree(teacher_dir, tmp_path / "teacher")
    options = ["algorithm=distill", f"algorithm.teacher={teacher}", "checkpoint.best=val/loss"]
    options.append(f"data.validation={write_jsonl(tmp_path / 'held_out.jsonl', rows[:2])}")
    train(*options, "trainer.stop_after=1")
    reference.make_model(teacher, seed=2)
    evaluation = ["task=eval", "run_dir=run", "logger=none"]
    refused = harness.start(tmp_path, *evaluation).finish(status=2)
    assert f"add algorithm.teacher={teacher}" in refused.output
    assert "is not the teacher that the run learnt from" in train(*options, "task=eval").output
    output = train(*options).output
    assert "Changed the teacher's weights" in output and "checkpoint.best starts again" in output


def test_a_run_keeps_the_commit_of_a_teacher_from_the_hub():
    requested = harness.compose("algorithm=distill", "algorithm.teacher=some/teacher")
    saved = RunState("", "", "", {key: value for key, value, _ in settings(requested)})
    saved.teacher_commit = "abc"
    other = harness.compose("algorithm=distill", "algorithm.teacher=other/teacher")
    for derive in (for_resume, for_evaluation):
        assert derive(requested, saved).algorithm.teacher_revision == "abc"
        assert derive(other, saved).algorithm.teacher_revision is None


def _turn_the_divergence_round():
    from nemo_like.engine.teacher import Teacher

    build = Teacher.__init__
    Teacher.__init__ = lambda self, stages, student, reverse: build(self, stages, student, True)


def test_verify_catches_the_wrong_divergence(train, distill):
    run = train(*distill, "task=verify", prepare=_turn_the_divergence_round, status=1)
    assert "MISMATCH" in run.output


def test_the_plan_counts_the_teachers_weights(train, distill, teacher_dir):
    gigabytes = []
    for name, options in (("sft", []), ("distill", distill)):
        run = train(*options, "task=plan", f"run_dir={name}")
        [stage] = json.loads((run.run_dir / "estimates.json").read_text())["memory_gb"]
        gigabytes.append(stage["weights"])
    teacher_bytes = sum(tensor.nbytes for tensor in weights(teacher_dir).values())
    assert gigabytes[1] - gigabytes[0] == pytest.approx(teacher_bytes / 2**30, rel=0.01)


def test_a_teacher_that_does_not_suit_is_refused_before_its_weights_are_read(
    train, teacher_dir, tmp_path
):
    student = reference.make_model(tmp_path / "student", vocab_size=300)
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(student)
    other = tmp_path / "other"
    shutil.copytree(student, other, ignore=shutil.ignore_patterns("*.safetensors"))
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other)
    for options, message in [
        ([], "algorithm.teacher is not set"),
        (["algorithm.teacher=./nowhere"], "algorithm.teacher=./nowhere"),
        ([f"algorithm.teacher={other}", f"model.name={student}"], "Id 258 is '<new>' in the one"),
        ([f"algorithm.teacher={student}"], "put a tokenizer in both folders"),
        ([f"algorithm.teacher={teacher_dir}", *layout("pp=5")], "algorithm.teacher: parallel.pp"),
    ]:
        assert message in train("algorithm=distill", *options, status=2).output

    (student / "model.safetensors").unlink()
    options = ["algorithm=distill", f"algorithm.teacher={other}", f"model.name={student}"]
    for task in ("train", "prepare"):
        assert "has other tokens" in train(*options, f"task={task}", status=2).output

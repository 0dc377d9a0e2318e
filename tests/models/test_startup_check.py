"""The check before step 1 refuses what would be wrong, and the layout that it advises is right."""

import gc
import pickle
import re
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.integrations import use_kernel_func_from_hub_with_fallback

from nemo_like.collectives import own_rank
from nemo_like.engine.layers.stage import Stage
from nemo_like.engine.layers.transformers_stage.token_mixing import _ModuleMixer
from nemo_like.engine.state.data_parallel import DataParallel
from nemo_like.runtime.launch import run_ranks
from nemo_like.runtime.rank import Work
from nemo_like.training.inputs import load_source
from nemo_like.verify.plain_model import PlainModel
from nemo_like.verify.startup import check, failures, try_job_layout
from nemo_like.verify.startup.small_model import random_tokens
from tests import harness, reference, rewards
from tests.harness import layout, write_jsonl
from tests.models.faulty_model import FaultyConfig

PASSED = "matches transformers in this layout"


def prepare():
    """Unpickling this in the launcher registers the faulty model, which its ranks inherit."""
    failures.WAIT_FOR_OTHERS_S = 5.0


@pytest.fixture
def faulty(tmp_path):
    def make(habit, **changes):
        folder = tmp_path / f"model-{habit}"
        changes |= {"habit": habit, "num_hidden_layers": 3}
        return reference.make_model(folder, FaultyConfig.model_type, **changes)

    return make


@pytest.fixture
def grpo(tmp_path):
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"input_ids": [5, 6, 7], "row": 0}])
    return [
        "algorithm=grpo",
        f"data.train={prompts}",
        f"algorithm.rewards=[{rewards.__file__}:recorded]",
        "algorithm.group_size=2",
        "algorithm.max_new_tokens=4",
    ]


def refusal(run):
    assert "Traceback" not in run.output
    assert not (run.run_dir / "metrics.jsonl").exists()
    [message] = re.split("^Error: ", run.output, flags=re.MULTILINE)[1:]
    return message.strip()


@pytest.mark.parametrize(
    ("habit", "settings", "cause", "advice"),
    [
        (
            "shifts_tokens",
            "cp=2",
            "its logprobs differ",
            "parallel.cp=1 packing=padded packing.rows=1 parallel.dp=2",
        ),
        ("uses_handed_state", "pp=2", "its logprobs differ", "parallel.pp=1 parallel.dp=2"),
        # The pipeline is not to blame, and stays.
        (
            "norms_heads_by_size",
            "tp=2 pp=2",
            "its forward pass fails",
            "parallel.tp=1 parallel.dp=2",
        ),
    ],
    ids=["packing", "pp", "tp"],
)
def test_a_refusal_advises_a_layout_that_trains(
    train, faulty, rows, forked_device, habit, settings, cause, advice
):
    folder = faulty(habit)
    job = [f"model.name={folder}", f"device={forked_device}", *layout(settings)]
    message = refusal(train(*job, prepare=prepare, status=2))
    assert cause in message
    assert message.splitlines()[-1] == f"It matches with these overrides: {advice}"

    run = train(*job, *advice.split(), prepare=prepare)  # In the same run_dir.
    assert run.output.count(PASSED) == 1
    history = reference.train(reference.load(folder), reference.in_batches(rows, 6), lr=1e-3)
    reference.assert_same_history(run.steps, history)


@pytest.mark.parametrize(
    ("habit", "cause"),
    [("sizes_gradient", "its backward pass fails"), ("fails_on_rank_1", "Not on this rank")],
)
def test_a_rank_that_cannot_reach_the_others_still_advises(
    train, faulty, forked_device, habit, cause
):
    job = [f"model.name={faulty(habit)}", f"device={forked_device}", *layout("tp=2")]
    message = refusal(train(*job, prepare=prepare, status=2))
    assert cause in message
    assert message.endswith("It matches with these overrides: parallel.tp=1 parallel.dp=1")


def test_a_model_that_no_layout_can_decode_is_not_supported(train, faulty, grpo):
    job = [f"model.name={faulty('shifts_tokens')}", *grpo, *layout("dp=1")]
    message = refusal(train(*job, prepare=prepare, status=2))
    assert "its decoded logprobs differ" in message
    assert "not supported" in message


@pytest.mark.parametrize("task", ["eval", "verify"])
def test_the_other_tasks_that_compute_are_checked(train, faulty, task):
    job = [f"model.name={faulty('shifts_tokens')}", f"task={task}", *layout("dp=1")]
    message = refusal(train(*job, prepare=prepare, status=2))
    assert message.endswith("It matches with these overrides: packing=padded packing.rows=1")


def test_running_out_of_memory_is_no_refusal(train, faulty):
    job = [f"model.name={faulty('runs_out_of_memory')}", *layout("tp=2")]
    assert "ran out of GPU memory" in train(*job, prepare=prepare, status=1).output


def _try_on_rank(jobs, results, device):
    verdicts = []
    for config, source in jobs:
        random_state = torch.get_rng_state()
        verdicts.append(try_job_layout(config, source, device))
        assert torch.equal(torch.get_rng_state(), random_state)
    alive = {type(item) for item in gc.get_objects()}
    assert not any(issubclass(kind, Stage | DataParallel | PlainModel) for kind in alive)
    (results / f"{own_rank()}.verdicts").write_bytes(pickle.dumps(verdicts))


def _try_all(jobs, settings, device, results):
    opened = []
    for overrides in jobs:
        config = harness.compose(*overrides, *settings)
        opened.append((config, load_source(config.model, None, weights=False)))
    work = Work(partial(_try_on_rank, opened, results), device, harness.TIMEOUT_S)
    run_ranks(work, harness.world_size(settings))


def causes(jobs, settings, device, folder):
    """Each job's cause of refusal, or None. All ranks must agree."""
    settings = [f"device={device}", *layout(settings)]
    harness.Launch(partial(_try_all, jobs, settings, device, folder), settings, folder).finish()
    first, *others = (pickle.loads(path.read_bytes()) for path in folder.glob("*.verdicts"))
    assert others and all(other == first for other in others)
    return [verdict.fault and verdict.fault.cause for verdict in first]


def test_what_tp_breaks_is_found_and_a_near_tie_is_not(base, faulty, tmp_path):
    first_token = int(random_tokens(np.random.default_rng(0), 1)[0])
    folders = [
        faulty("norms_heads"),
        faulty("centres_gradient"),
        faulty("", tied_token=first_token),
    ]
    jobs = [[*base, f"model.name={folder}"] for folder in folders]
    assert causes(jobs, "tp=2", "cpu", tmp_path) == [
        "its logprobs differ from transformers'",
        "its gradients differ from transformers'",
        None,
    ]


def test_a_sound_job_passes_with_every_feature(base, grpo, device, tmp_path):
    """There are more replicas than sets of samples, so some run nothing but padding."""
    folder = reference.make_model(tmp_path / "model", "mixtral", num_hidden_layers=2)
    features = [f"model.name={folder}", "lora.rank=2", "trainer.recompute=true", "precision=bf16"]
    features.append("lora.targets=[attention,experts,embedding,head]")
    assert causes([[*base, *grpo, *features]], "dp=4 ep=2", device, tmp_path) == [None]


def test_the_check_uses_no_tf32():
    with check._exact_and_quiet():
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_a_mixer_uses_a_package_of_kernels_in_bf16_alone(monkeypatch):
    package = SimpleNamespace(mix=lambda batch, cache: batch + 1)
    monkeypatch.setitem(sys.modules, "kernels_of_mine", package)
    with_kernels = use_kernel_func_from_hub_with_fallback("mix", "kernels_of_mine")
    mixer = _ModuleMixer(with_kernels(lambda batch, cache: batch), "cache", config=None)
    assert mixer(torch.zeros(1), None) == 0
    assert mixer(torch.zeros(1).bfloat16(), None) == 1


def test_a_sample_beyond_a_table_of_positions_is_refused(train, tmp_path):
    folder = reference.make_model(tmp_path / "model", "gpt2", max_position_embeddings=48)
    run = train(f"model.name={folder}", "data.max_length=64", *layout("dp=1"), status=2)
    assert "Samples reach 60 tokens" in refusal(run)
    assert "data.max_length=48" in refusal(run)


def test_dropout_is_off_and_the_log_says_so(train, rows, tmp_path):
    folder = reference.make_model(tmp_path / "model", attention_dropout=0.5, num_hidden_layers=1)
    run = train(f"model.name={folder}", *layout("dp=2"))
    assert (
        run.output.count("no dropout or jitter, though config.json has attention_dropout=0.5") == 1
    )
    history = reference.train(reference.load(folder), reference.in_batches(rows, 6), lr=1e-3)
    reference.assert_same_history(run.steps, history)

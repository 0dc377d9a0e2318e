"""transformers' layers on a GPU: overlapped communication, flash attention, and waits for it."""

from functools import partial

import pytest
import torch

from tests.harness import each_on_ranks, layout
from tests.models.test_bf16 import EVERY_EXPERT, assert_rounds_like_transformers, first_step
from tests.models.test_layouts import assert_trains_like, three_steps
from tests.simulated_gpu import state
from tests.test_gpu_decoding import with_and_without_graphs
from tests.test_gpu_step import one_more_pair

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


@pytest.fixture
def on_gpus(base, family):
    def on_gpus(function, names, settings):
        common = ["device=cuda", *layout(settings)]
        return each_on_ranks(
            function, {name: [*base, *family(name).overrides, *common] for name in names}
        )

    return on_gpus


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (["qwen3_next"], "dp=2 ep=2"),
        (["gemma4_moe"], "pp=2 vpp=2 dp=2 trainer.recompute=true"),
    ],
)
def test_overlapped_data_parallelism_equals_transformers(on_gpus, family, names, settings):
    """A mixer reads its convolution's weight without calling it, perhaps while it is gathered."""
    for name, ranks in on_gpus(three_steps, names, settings).items():
        assert_trains_like(family(name), ranks)


def _first_step_and_launches(engine):
    state.launches.clear()
    return first_step(engine), set(state.launches)


def test_flash_takes_windows_sinks_and_unequal_head_sizes(base, family):
    models = {name: family(name, **EVERY_EXPERT[name]) for name in ("gpt_oss", "deepseek_v3")}
    settings = layout("device=cuda tp=2 ep=2 precision=bf16 optim.clip_grad=0")
    jobs = {name: [*base, *model.overrides, *settings] for name, model in models.items()}
    for name, ranks in each_on_ranks(_first_step_and_launches, jobs).items():
        results, launches = zip(*ranks, strict=True)
        assert_rounds_like_transformers(models[name], results)
        if state.device.installed:  # Only the simulated device counts them.
            assert {"_flash_attention_backward", "_varlen_attn_backward"} & launches[0]
            assert "_grouped_mm" in launches[0]


def test_the_host_never_waits_inside_a_microbatch(on_gpus, simulated, subtests):
    """A real GPU may lack the grouped kernel, and then waits once in each layer of experts."""
    names = ["deepseek_v3", "gpt_oss", "qwen3_5_text", "gemma2", "gemma4_shared", "phi3"]
    for name, ranks in on_gpus(partial(one_more_pair, False), names, "precision=bf16").items():
        with subtests.test(name):
            [(of_step, added, _)] = ranks
            assert len(of_step) <= 1, of_step  # After the last backward pass, to time it.
            assert not added


def test_graphs_of_decoding_change_no_bit(base, family, subtests):
    names = ["deepseek_v3", "gpt_oss", "qwen3_5_text", "gemma2", "gemma4_shared"]
    settings, jobs = layout("device=cuda precision=bf16 packing.max_tokens=128"), {}
    for name in names:
        jobs[name] = [*base, *family(name, **EVERY_EXPERT.get(name, {})).overrides, *settings]
    for name, [(replayed, plain, replays, gap)] in each_on_ranks(
        with_and_without_graphs, jobs
    ).items():
        with subtests.test(name):
            assert replayed == plain and gap < 0.05
            lacks_kernel = name in EVERY_EXPERT and torch.cuda.get_device_capability()[0] != 9
            assert replays > 30 or lacks_kernel

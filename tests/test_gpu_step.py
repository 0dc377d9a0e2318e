"""What a step asks of a GPU: how often the host waits, what is launched, and what overlaps."""

import warnings
from collections import Counter
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.algorithms.grpo.loss import clipped_objective
from nemo_like.algorithms.sft import cross_entropy
from nemo_like.engine.microbatches import process_global_batch
from nemo_like.engine.scheduling import PlacedBatch
from nemo_like.interfaces import Objective
from tests import reference
from tests.harness import layout, on_ranks
from tests.simulated_gpu import state
from tests.test_families import make
from tests.test_packing_and_loss import as_samples

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

BF16 = ["device=cuda", "precision=bf16"]
ALIGNED = {"moe_intermediate_size": 16}  # The grouped kernel needs widths that 8 divides.
LAYERS = 5


@contextmanager
def watching_syncs():
    """Gives a list that afterwards has one entry for each time that the host waited."""
    syncs = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield syncs
        torch.cuda.set_sync_debug_mode("default")
    syncs += [str(one.message) for one in caught if state.SYNC_WARNING in str(one.message)]


def measured_passes(engine, microbatches, grpo=False):
    """The waits and the launches of forward and backward over this many microbatches."""
    samples = as_samples(reference.make_rows([21, 9, 14] * microbatches))
    own = [[(index,) for index in range(3 * n, 3 * n + 3)] for n in range(microbatches)]
    batch = PlacedBatch(process_global_batch(samples), own, engine.model.scheduler.planner.packing)
    objective, inputs = cross_entropy(batch), None
    if engine.model.teacher:
        objective = Objective(lambda x: {"train/loss": x.divergence.sum()}, needs_divergence=True)
    if grpo:
        config = GrpoConfig(ratio="sequence", kl_coef=0.1, entropy_coef=0.1, dual_clip=3)
        objective = clipped_objective(config, batch.global_valid_toks)
        names = "advantage", "weight", "sampler", "reference"
        inputs = dict.fromkeys(names, [1.0] * len(samples))
    compute_gradients = partial(engine.trainer.compute_gradients, batch, objective, inputs)
    compute_gradients()  # A GPU's first pass sets up libraries and memory.
    state.launches.clear()
    with watching_syncs() as syncs:
        compute_gradients()
    return syncs, Counter(state.launches)


def one_more_pair(grpo, engine):
    """What two more microbatches add. A step's fixed costs cancel."""
    (few_syncs, few), (syncs, launches) = (measured_passes(engine, n, grpo) for n in (2, 4))
    return few_syncs, Counter(syncs) - Counter(few_syncs), launches - few


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3", "dp=1"),
        ("qwen2", "lora.rank=2 lora.tokens=[3,60] trainer.recompute=true"),
        ("llama3", "dp=1"),
        ("llama3", "tp=2 pp=2 cp=2"),
        ("qwen3", "pp=2 vpp=2 dp=2"),
        ("qwen2", "tp=4 sp=false precision=fp32"),
    ],
)
def test_the_host_never_waits_inside_a_dense_microbatch(base, tmp_path, name, settings):
    overrides = [*base, *BF16, f"model.name={make(name, tmp_path)}", *layout(settings)]
    with_grpos_loss = name == "llama3"
    for of_step, added, _ in on_ranks(partial(one_more_pair, with_grpos_loss), *overrides):
        assert len(of_step) <= 1, of_step  # After the last backward pass, to time it.
        assert not added


def test_the_host_never_waits_for_a_teachers_microbatch(base, distill):
    [(_, added, _)] = on_ranks(partial(one_more_pair, False), *base, *distill, *BF16, *layout(""))
    assert not added


@pytest.mark.parametrize(
    ("settings", "waits"),
    [("dp=1", 0), ("dp=2 ep=2", 1), ("precision=fp32", 1), ("tp=2 ep=2 precision=fp32", 1)],
)
def test_the_host_waits_at_most_once_in_a_layer_of_experts(base, tmp_path, settings, waits):
    if not waits and torch.cuda.get_device_capability()[0] not in (9, 10):
        waits = 1  # torch has no grouped kernel for this GPU.
    overrides = [*base, *BF16, f"model.name={make('moe', tmp_path, **ALIGNED)}", *layout(settings)]
    for _, added, _ in on_ranks(partial(one_more_pair, False), *overrides):
        assert added.total() == 2 * LAYERS * waits, added


@pytest.mark.parametrize("settings", ["dp=1", "dp=2 ep=2"])
def test_launches_do_not_grow_with_the_number_of_experts(simulated, base, tmp_path, settings):
    counts = []
    for experts in (4, 32):
        folder = make("moe", tmp_path / str(experts), num_experts=experts, **ALIGNED)
        overrides = [*base, *BF16, f"model.name={folder}", *layout(settings)]
        counts.append(on_ranks(partial(one_more_pair, False), *overrides)[0][2])
    assert counts[0] == counts[1]
    assert counts[0]["_grouped_mm"] == 2 * LAYERS * 6  # Two layers' outputs and both gradients.


def test_adapters_of_experts_and_tables_need_no_wait_and_no_loop(simulated, base, tmp_path):
    lora = ["lora.rank=3", "lora.targets=[experts,embedding,head]", "lora.tokens=[3,60]"]
    overrides = [*base, *BF16, f"model.name={make('moe', tmp_path, **ALIGNED)}", "parallel.dp=1"]
    [(_, waits, launches)] = on_ranks(partial(one_more_pair, False), *overrides, *lora)
    assert not waits
    # For each of two stacks: its output and one gradient, and each factor's output and two.
    assert launches["_grouped_mm"] == 2 * LAYERS * 2 * (2 + 2 * 3)


def test_a_dense_layer_launches_only_fused_kernels(simulated, base, tmp_path):
    counts = []
    for layers in (1, 2):
        folder = make("qwen3", tmp_path / str(layers), num_hidden_layers=layers)
        overrides = [*base, *BF16, f"model.name={folder}", "parallel.dp=1"]
        counts.append(on_ranks(partial(one_more_pair, False), *overrides)[0][2])
    assert {name: count / 2 for name, count in (counts[1] - counts[0]).items()} == {
        "mm": 8,  # Four outputs, and the gradients of their inputs.
        "addmm": 4,  # Their weights' gradients, straight into the fp32 buffer.
        "_varlen_attn": 1,
        "_varlen_attn_backward": 1,
        "zeros": 2,  # torch's, as gradients of its unused outputs.
        "rms_norm": 2,
        "rms_norm_backward": 2,
        "compiled": 4,  # The rotation and SwiGLU, each forward and backward.
        "add": 4,  # The residuals, forward and backward.
        "add_": 4,  # All four norms' gradients, into the buffer.
        "sum": 2,  # The gradients of the queries' and the keys' norms,
        "_to_copy": 2,  # in their dtype.
    }


def _order_of_a_step(rows, engine):
    """Collectives of the second step, with "compute" wherever matmuls ran between them."""
    samples, order = as_samples(rows), []
    engine.sft_step(samples, lr=1e-3)
    launch = state.launch

    def noting(name):
        kinds = {"mm": "compute", "gather": "gather", "reduce_scatter": "reduce"}
        order.extend(kind for word, kind in kinds.items() if word in name)
        launch(name)

    state.launch = noting
    engine.sft_step(samples, lr=1e-3)
    return [kind for before, kind in zip([None, *order], order, strict=False) if kind != before]


def test_reducing_and_gathering_alternate_with_compute(simulated, base, rows):
    for order in on_ranks(partial(_order_of_a_step, rows), *base, *BF16, *layout("dp=2")):
        text = " ".join(order)
        assert text.count("gather compute") >= LAYERS - 1
        assert text.count("reduce compute") >= LAYERS - 1
        assert text.endswith("reduce gather")  # The next step's first bucket is on its way.


@pytest.mark.parametrize("settings", ["pp=3", "pp=2 vpp=2"])
def test_stages_exchange_no_shapes(simulated, train, settings):
    run = train(*BF16, *layout(settings))
    for events in run.traces.values():
        transfers = [one for one in events if one["at"].startswith("p2p_communication.py")]
        sizes = [size for one in transfers for size in one.get("sizes", [])]
        assert sizes and all(size.endswith("bfloat16") for size in sizes)
        assert not any(one["op"] == "sync" for one in transfers)


def test_every_communicator_is_made_before_any_weight_is_loaded(simulated, train, tmp_path):
    settings = layout("tp=2 pp=2 vpp=2 dp=2 ep=2")
    run = train(*BF16, f"model.name={make('moe_unnormalised', tmp_path, **ALIGNED)}", *settings)
    for events in run.traces.values():
        first_uses = {}
        for one in events:
            if one.get("nccl") and len(one["ranks"]) > 1:
                key = one["group"], one["peer"], one["batch"] is None
                first_uses.setdefault(key, one["at"])
        assert {place.split(":")[0] for place in first_uses.values()} == {"topology.py"}


def test_plain_data_parallelism_opens_two_gloo_meshes(simulated, train):
    events = train(*BF16, *layout("dp=3")).traces[0]
    large = [one for one in events if one["op"] == "new_group" and one["size"] > 1]
    assert len(large) > 5 and sum(one["gloo"] for one in large) == 1  # For saves, beside the world.


def test_the_share_of_the_peak_is_logged(simulated, train):
    for row in train(*BF16, *layout("dp=2")).steps:
        assert row["train/mfu"] == pytest.approx(row["train/flops_per_s"] / (2 * 989e12))

"""A mixer must see each sample whole and in order, in training and in decoding."""

from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.engine.broadcast import StageRole
from nemo_like.engine.layers.mixing import batches_of_similar_length
from nemo_like.engine.microbatches import process_global_batch, process_microbatch
from nemo_like.planning.packing import MOST_PADDED_SIZE, Packing
from nemo_like.sample import Sample, SampleSet
from tests.harness import layout, on_ranks


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(64, 8192), min_size=1, max_size=200))
def test_batches_are_few_and_waste_little(lengths):
    batches = batches_of_similar_length(lengths)
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert len(batches) <= 1 + np.log(max(lengths) / min(lengths)) / np.log(MOST_PADDED_SIZE)
    for batch in batches:
        own = [lengths[index] for index in batch]
        assert own[0] == max(own)
        assert len(own) * own[0] <= MOST_PADDED_SIZE * sum(own)


def mixed_gradients(engine):
    """Checks outputs and gradients of a GRU over microbatches against a sample at a time."""
    torch.manual_seed(0)
    table = torch.randn(50, 6, dtype=torch.float64, requires_grad=True)
    gru = torch.nn.GRU(6, 50, batch_first=True, dtype=torch.float64)
    weights = [table, *gru.parameters()]
    calls = []

    def mixer(batch, cache):
        calls.append(batch.shape[:2])
        return gru(batch)[0]

    rows = [np.random.default_rng(n).integers(50, size=n, dtype=np.int32) for n in (9, 70, 150, 3)]
    rows[1][:5] = rows[0][:5]
    samples = [Sample(ids, ids) for ids in rows]
    batch = replace(process_global_batch(samples), prefixes=[5, 5, 0, 0])
    topology = engine.topology
    packing = Packing(512, 2 * topology.cp.size())
    for bundles in ([(2,), (0, 1), (3,)], []):
        microbatch = process_microbatch(batch, bundles, packing, StageRole(True, True), topology)
        inputs, targets = microbatch.inputs, microbatch.targets
        output = inputs.attention_pattern.mix(0, mixer, table[inputs.input_ids])
        assert len(output) == len(inputs.input_ids) and output.isfinite().all()
        loss = output[targets.rows, targets.tokens].square().sum()
        found = [loss.detach(), *torch.autograd.grad(loss, weights)]
        for tensor in found:
            dist.all_reduce(tensor, group=topology.cp)

        plain = 0 * sum(weight.sum() for weight in weights)
        for member in sum(bundles, ()):
            ids = torch.from_numpy(rows[member]).long()
            plain = plain + gru(table[ids])[0][:-1].gather(1, ids[1:, None]).square().sum()
        torch.testing.assert_close(found, [plain, *torch.autograd.grad(plain, weights)])

        owners = targets.samples[targets.sample_of_target[targets.target_indices]]
        unshared = inputs.position_ids[targets.rows] >= torch.tensor(batch.prefixes)[owners]
        lengths = inputs.attention_pattern.sample_lengths[targets.rows]
        assert torch.equal(lengths[unshared], torch.tensor(batch.lengths)[owners][unshared])
    return calls


def test_a_mixer_gets_whole_samples_under_cp_and_shared_prefixes(base):
    for calls in on_ranks(mixed_gradients, *base, *layout("cp=2")):
        assert calls == [(1, 150), (3, 70), (1, 1)]


def bundled_lengths(engine):
    scheduler = replace(engine.model.scheduler, rope_switches=[20])
    ids = np.arange(30, dtype=np.int32)
    samples = [Sample(ids[:length], ids[:length]) for length in (19, 20, 21, 22)]
    results = []
    for items in (samples, [SampleSet(samples, prefix=17)], [SampleSet(samples, 17, True)]):
        batch = scheduler.place(items)
        [microbatch] = batch.microbatches
        shared = [bundle for bundle in microbatch if batch.data.prefixes[bundle[0]]]
        results.append([sorted(len(samples[member]) for member in bundle) for bundle in shared])
    return results


def test_samples_on_two_sides_of_longropes_switch_share_no_prefix(base):
    [(found, stated, together)] = on_ranks(bundled_lengths, *base, "packing.max_tokens=128")
    assert found == stated == [[19, 20], [21, 22]]
    assert together == []

"""What each rank receives at TP=2, PP=4, on the real path of a training step."""

from functools import partial
from unittest.mock import MagicMock, patch

import pytest
import torch.distributed as dist

from nemo_like.engine import broadcast, microbatches
from nemo_like.planning.packing import Packing
from tests import reference
from tests.harness import layout, on_ranks
from tests.test_packing_and_loss import as_samples

METADATA = {"cu_seqlens", "cu_seqlens_padded", "parents", "position_ids", "routing"}
TARGETS = {
    "target_rows",
    "target_tokens",
    "target_indices",
    "sample_of_target",
    "samples",
    "loss_inputs",
}


def _received(rows, engine):
    seen = []

    def spy(*arguments):
        with patch.object(dist, "broadcast", wraps=dist.broadcast) as collective:
            fields = broadcast.broadcast_microbatch(*arguments)
        values = {name: tensor.tolist() for name, tensor in fields.items()}
        seen.append((arguments[0] is not None, collective.call_count, values))
        return fields

    with patch.object(microbatches, "broadcast_microbatch", spy):
        engine.sft_step(as_samples(rows), lr=0.0)
    return engine.topology.pp.rank(), engine.topology.tp.rank(), seen


def test_every_stage_gets_the_metadata_and_only_the_ends_get_more(base, device):
    function = partial(_received, reference.make_rows([7, 5, 3]))
    overrides = [f"device={device}", "partition=round_robin", *layout("tp=2 pp=4")]
    ranks = on_ranks(function, *base, *overrides)
    needs = [METADATA | {"input_ids"}, METADATA, METADATA, METADATA | TARGETS]
    by_place = {}
    for stage, tp_rank, [(built_here, collectives, fields)] in ranks:
        assert (built_here, collectives) == (tp_rank == 0, 2)
        assert set(fields) == needs[stage]
        assert fields["cu_seqlens"] == [0, 7, 12, 15]
        assert fields["cu_seqlens_padded"] == [0, 8, 14, 18]
        by_place[stage, tp_rank] = fields
    assert all(by_place[stage, 0] == by_place[stage, 1] for stage in range(4))


def _merge_the_samples_on_middle_stages():
    def as_one_sample(fields, role, tp):
        fields = broadcast.broadcast_microbatch(fields, role, tp)
        if not (role.first or role.last):
            whole = fields["cu_seqlens_padded"][[0, -1]]
            fields |= {"cu_seqlens": whole, "cu_seqlens_padded": whole}
            fields["parents"] = fields["parents"][:1]
        return fields

    microbatches.broadcast_microbatch = as_one_sample


def test_middle_stages_attend_by_the_boundaries_that_they_receive(train, model_dir, rows):
    [expected] = reference.train(reference.load(model_dir), [rows[:6]], lr=1e-3)
    options = [*layout("pp=3"), "trainer.max_steps=1"]
    reference.assert_same_history(train(*options).steps, [expected])
    merged = train(*options, "run_dir=merged", prepare=_merge_the_samples_on_middle_stages)
    with pytest.raises(AssertionError):
        reference.assert_same_history(merged.steps, [expected])


def _timed_microbatches(engine):
    timer = MagicMock()
    batch = microbatches.process_global_batch(as_samples(reference.make_rows([7, 5, 3])))
    results = []
    for packing in (Packing(64), Packing(64, padded=True)):
        role = broadcast.StageRole(first=True, last=True)
        iterator, *sizes = microbatches.get_microbatch_iterator(
            batch, [[(0,), (1,)], [(2,)]], packing, role, engine.topology, timer
        )
        results.append((*sizes, [len(one.inputs.input_ids) for one in iterator]))
    return results, timer.return_value.__exit__.call_count


def test_the_iterator_gives_the_schedule_its_sizes(base):
    [(results, timed)] = on_ranks(_timed_microbatches, *base)
    assert results == [(2, 1, 12, [12, 3]), (2, 2, 7, [14, 3])]
    assert timed == 4

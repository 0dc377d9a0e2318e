"""Packing must not let samples meet, and the loss must not depend on how they were split."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.algorithms.sft import cross_entropy
from nemo_like.engine.microbatches import build_fields, process_global_batch
from nemo_like.engine.packing import PackLayout
from nemo_like.interfaces import Targets
from nemo_like.planning.packing import Packing
from nemo_like.sample import Sample
from tests import reference
from tests.harness import assemble, layout, on_ranks, own_pieces, write_jsonl


def as_samples(rows):
    return [Sample(*(np.int32(row[key]) for key in ("input_ids", "labels"))) for row in rows]


def all_trained(*sequences):
    return as_samples({"input_ids": ids, "labels": ids} for ids in sequences)


def untrained(row):
    return {**row, "labels": [-100] * len(row["labels"])}


def test_targets_shift_within_a_sample_and_positions_restart():
    batch = process_global_batch(all_trained([10, 11, 12], [20, 21]))
    fields = build_fields(batch, [(0,), (1,)], Packing(64), cp=1, cp_rank=0)
    assert (batch.global_valid_seqs, batch.global_valid_toks) == (2, 3)
    assert fields["position_ids"].tolist() == [0, 1, 2, 0, 1]
    assert fields["target_rows"].tolist() == [0, 1, 3]
    assert fields["target_tokens"].tolist() == [11, 12, 21]
    assert fields["sample_of_target"].tolist() == [0, 0, 1]


def test_offsets_and_shards_at_cp_2():
    batch = process_global_batch(all_trained(range(1, 8), range(11, 14), range(21, 26)))
    first, second = (
        build_fields(batch, [(0,), (1,), (2,)], Packing(64, 4), 2, rank) for rank in (0, 1)
    )
    assert first["cu_seqlens"].tolist() == [0, 7, 10, 15]
    assert first["cu_seqlens_padded"].tolist() == [0, 8, 12, 20]
    assert first["input_ids"].tolist() == [1, 2, 7, 0, 11, 0, 21, 22, 0, 0]
    assert second["input_ids"].tolist() == [3, 4, 5, 6, 12, 13, 23, 24, 25, 0]
    assert first["target_tokens"].tolist() == [2, 3, 12, 22, 23]
    assert second["target_tokens"].tolist() == [4, 5, 6, 7, 13, 24, 25]


def test_a_shared_prompts_last_token_predicts_each_completion():
    rows = [[1, 2, 3, 10, 11], [1, 2, 3, 20]]
    samples = [Sample(np.int32(ids), np.int32([-100] * 3 + ids[3:])) for ids in rows]
    batch = replace(process_global_batch(samples), prefixes=[3, 3])
    fields = build_fields(batch, [(0, 1)], Packing(64), 1, 0)
    assert fields["input_ids"].tolist() == [1, 2, 3, 10, 11, 20]
    assert fields["position_ids"].tolist() == [0, 1, 2, 3, 4, 3]
    assert fields["parents"].tolist() == [-1, 0, 0]
    assert fields["target_rows"].tolist() == [2, 3, 2]
    assert fields["target_tokens"].tolist() == [10, 11, 20]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(1, 4), st.booleans())
def test_samples_survive_pack_shard_gather_unpack(lengths, cp, padded):
    sequences = [np.arange(length) + 100 * index for index, length in enumerate(lengths)]
    pack = PackLayout.of(
        lengths, Packing(999, 2 * cp if cp > 1 else 1, padded).padded_lengths(lengths)
    )
    shards = [pack.pack(sequences)[pack.shard_index(cp, rank)] for rank in range(cp)]
    assert len({len(shard) for shard in shards}) == 1
    unpacked = pack.unpack(np.concatenate(shards)[pack.gather_index(cp)])
    assert [x.tolist() for x in unpacked] == [x.tolist() for x in sequences]


def _logprobs_of_each(batches, engine):
    return [engine.logprobs(as_samples(rows)) for rows in batches]


@pytest.mark.parametrize("settings", ["dp=1", "tp=2 cp=2"])
def test_changing_a_sample_leaves_its_neighbours_alone(base, device, settings):
    rows = reference.make_rows([12, 9, 7])
    other = {**rows[1], "input_ids": rows[1]["input_ids"][::-1]}
    function = partial(_logprobs_of_each, [rows, [rows[0], other, rows[2]]])
    before, after = on_ranks(function, *base, f"device={device}", *layout(settings))[0]
    counts = [len(sample.target_positions) for sample in as_samples(rows)]
    same = list(map(torch.equal, before.split(counts), after.split(counts)))
    assert same == [True, False, True]


def test_the_loss_divides_once_by_the_global_target_count():
    objective = cross_entropy(process_global_batch(all_trained(range(2), range(10))))
    microbatches = [torch.tensor([-4.0]), torch.full((9,), -1.0), torch.empty(0)]
    terms = [objective.terms(Targets(x, None, {}, None, None))["train/loss"] for x in microbatches]
    assert sum(terms).item() == pytest.approx(1.3)
    assert terms[2].item() == 0


def _gradient(rows, engine):
    samples = as_samples(rows)
    loss = engine.sft_step(samples, lr=0.0)["train/loss"]
    return loss, own_pieces(engine, "grad")


ONE_TARGET = [{"input_ids": [5, 6, 7, 8, 9], "labels": [-100, -100, -100, 8, -100]}]
SKEWED = reference.make_rows([60, 2, 58, 3, 59, 2])
WITH_UNTRAINED = [untrained(SKEWED[0]), SKEWED[2], untrained(SKEWED[4])]


@pytest.mark.parametrize(
    ("batch", "settings"),
    [
        (ONE_TARGET, "cp=1"),
        (ONE_TARGET, "cp=2"),
        (ONE_TARGET, "cp=4"),
        (SKEWED, "dp=2 pp=2 partition=round_robin"),  # Three microbatches against one.
        (SKEWED[:2], "dp=4"),  # Two ranks without a sample.
        (SKEWED[:1], "dp=2 tp=2 cp=2"),
        (WITH_UNTRAINED, "tp=2 pp=2 cp=2"),  # Microbatches without targets.
    ],
)
def test_every_gradient_equals_transformers(base, model_dir, device, batch, settings):
    overrides = [*base, f"device={device}", "optim.clip_grad=0", *layout(settings)]
    losses, pieces = zip(*on_ranks(partial(_gradient, batch), *overrides), strict=True)
    model = reference.load(model_dir)
    loss = reference.sft_loss(model, batch)
    assert losses == pytest.approx([loss.item()] * len(losses), rel=1e-5)
    reference.assert_same_tensors(assemble(pieces), reference.gradients(model, loss))


def test_a_batch_without_targets_makes_no_update(train, model_dir, rows, tmp_path):
    data = write_jsonl(tmp_path / "gap.jsonl", [rows[0], untrained(rows[1]), rows[2]])
    run = train(f"data.train={data}", "trainer.batch_size=1", *layout("pp=2 dp=2"))
    first, gap, last = run.steps
    assert (gap["train/loss"], gap["train/grad_norm"], gap["train/target_tokens"]) == (0, 0, 0)
    history = reference.train(reference.load(model_dir), [rows[:1], rows[2:3]], lr=1e-3)
    reference.assert_same_history([first, last], history)


def test_rows_that_truncation_leaves_without_targets(train, tmp_path):
    late = {"input_ids": [5] * 9, "labels": [-100] * 8 + [5]}
    data = write_jsonl(tmp_path / "late.jsonl", [late, late, {"input_ids": [5, 6, 7]}])
    run = train(f"data.train={data}", "data.max_length=4")
    assert "2 of 3 rows" in run.output and "dropped" in run.output
    assert [row["train/tokens"] for row in run.steps] == [3]
    write_jsonl(data, [late])
    run = train(f"data.train={data}", "data.max_length=4", "run_dir=none", status=2)
    assert "data.max_length" in run.output


@pytest.mark.parametrize(("count", "settings"), [(3, "dp=4"), (11, "dp=2 tp=2 pp=2")])
def test_validation_scores_each_row_once(train, model_dir, rows, tmp_path, device, count, settings):
    held_out = reference.make_rows(range(4, 4 + 5 * count, 5), seed=1)
    data = write_jsonl(tmp_path / "validation.jsonl", held_out)
    overrides = [f"data.validation={data}", "trainer.validate_every=2", f"device={device}"]
    run = train(*overrides, *layout(settings))
    model = reference.load(model_dir)
    before = reference.sft_loss(model, held_out).item()
    reference.train(model, reference.in_batches(rows, 6), lr=1e-3)
    losses = {row["step"]: row["val/loss"] for row in run.metrics if "val/loss" in row}
    assert list(losses) == [0, 2, 3]
    assert losses[0] == pytest.approx(before, rel=1e-5)
    assert losses[3] == pytest.approx(reference.sft_loss(model, held_out).item(), rel=1e-5)

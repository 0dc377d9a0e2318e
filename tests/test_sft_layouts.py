"""The layout, the packing and the partition change the speed, never the result."""

import pytest
import torch
from transformers import get_scheduler

from tests import reference
from tests.harness import layout, write_jsonl


@pytest.fixture(scope="module")
def expected(model_dir, rows):
    model = reference.load(model_dir)
    history = reference.train(model, reference.in_batches(rows, 6), lr=1e-3)
    return history, model.state_dict()


@pytest.mark.parametrize(
    "settings",
    [
        "dp=1",
        "tp=2",
        "tp=2 sp=false",
        "pp=2",
        "pp=5",
        "cp=2",
        "cp=3",
        "dp=2",
        "tp=2 pp=4",
        "tp=2 pp=2 cp=2 dp=2",
        "dp=3 partition=round_robin",
        "dp=2 partition=longest_first",
        "dp=2 packing=padded",
        "tp=2 pp=2 cp=2 packing=padded packing.rows=2 packing.max_tokens=128",
        "tp=2 pp=2 cp=2 trainer.recompute=true",
        "optim.offload=true checkpoint.every=1",
        "tp=2 pp=2 dp=2 optim.offload=true checkpoint.every=1 checkpoint.buffer_gb=0",
    ],
)
def test_three_steps_equal_transformers(train, expected, device, settings):
    history, weights = expected
    run = train(f"device={device}", *layout(settings))
    reference.assert_same_history(run.steps, history)
    reference.assert_same_tensors(reference.load(run.run_dir / "hf").state_dict(), weights)


@pytest.mark.parametrize("settings", ["dp=1", "tp=2 pp=2 cp=2"])
def test_bf16_stays_near_fp32(train, expected, device, settings):
    run = train(f"device={device}", "precision=bf16", *layout(settings))
    reference.assert_same_history(run.steps, expected[0], tolerance=3e-2)


def test_samples_longer_than_an_attention_block(train, model_dir, tmp_path, device):
    rows = reference.make_rows([1000, 300, 530, 5])
    data = write_jsonl(tmp_path / "long.jsonl", rows)
    settings = layout("cp=2 trainer.batch_size=2 packing.max_tokens=null")
    run = train(f"device={device}", f"data.train={data}", *settings)
    history = reference.train(reference.load(model_dir), reference.in_batches(rows, 2), lr=1e-3)
    reference.assert_same_history(run.steps, history)


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_schedules_decay_and_epochs_equal_transformers(train, model_dir, rows, schedule):
    run = train(
        f"optim.schedule={schedule}",
        "optim.lr=1e-2",
        "optim.warmup_steps=2",
        "optim.weight_decay=0.5",
        "optim.clip_grad=0",
        "trainer.epochs=2",
    )
    name = {"constant": "constant_with_warmup"}.get(schedule, schedule)
    history = reference.train(
        reference.load(model_dir),
        reference.in_batches(rows, 6) * 2,
        lr=1e-2,
        weight_decay=0.5,
        clip=torch.inf,
        schedule=lambda optimizer: get_scheduler(name, optimizer, 2, 6),
    )
    reference.assert_same_history(run.steps, history)

"""DPO and distillation in each layout: three steps of losses and gradients against plain torch."""

from functools import partial

import pytest

from tests import reference
from tests.algorithm_steps import LORA, OPTIM, assert_trains_like_plain_torch, three_steps
from tests.harness import each_on_ranks, layout, write_jsonl

ON_POLICY = ["algorithm.on_policy=true", "algorithm.max_new_tokens=9", "algorithm.group_size=2"]
# By name: the settings of the loss, and the job's other overrides.
DPO = {
    "sigmoid": ({"beta": 0.3, "sft_coef": 0.2}, []),
    "ipo, LoRA": ({"loss": "ipo"}, LORA),
}
DISTILL = {
    "forward": ({}, []),
    "reverse, LoRA": ({"divergence": "reverse", "temperature": 1.5}, LORA),
    "on-policy": ({"divergence": "reverse", "temperature": 0.8}, ON_POLICY),
}


@pytest.mark.parametrize(
    "settings",
    [
        "dp=1",
        "tp=2",
        "pp=2 vpp=2",
        "cp=2 trainer.recompute=true",
        "dp=3",
        "dp=2 packing=padded packing.max_tokens=128",
        "tp=2 pp=2 cp=2",
    ],
)
def test_losses_and_gradients_equal_plain_torch(
    base, dpo, distill, model_dir, teacher_dir, pairs, rows, tmp_path, device, settings
):
    prompts = write_jsonl(
        tmp_path / "prompts.jsonl", [{"input_ids": x["input_ids"][:40]} for x in rows]
    )
    jobs = {}
    for algorithm, cases in ((dpo, DPO), (distill, DISTILL)):
        for name, (keys, more) in cases.items():
            jobs[name] = [*base, *algorithm, *OPTIM, *more, f"device={device}", *layout(settings)]
            jobs[name] += [f"algorithm.{key}={value}" for key, value in keys.items()]
    jobs["on-policy"].append(f"data.train={prompts}")
    results = each_on_ranks(three_steps, jobs)

    for name, (keys, _) in DPO.items():
        loss = partial(reference.dpo_loss, reference.load(model_dir), **keys)
        batches = reference.in_batches(pairs, 6)
        assert_trains_like_plain_torch(results[name], model_dir, batches, loss)
    for name, (keys, _) in DISTILL.items():
        loss = partial(reference.distill_loss, reference.load(teacher_dir), **keys)
        batches = results[name][0].sampled or reference.in_batches(rows, 6)
        assert_trains_like_plain_torch(results[name], model_dir, batches, loss)
    assert [len(step) for step in results["on-policy"][0].sampled] == [12, 12, 8]

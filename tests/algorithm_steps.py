"""Three steps of an algorithm on real ranks, and the same steps in plain torch and PEFT."""

import re
from typing import NamedTuple

import peft
import torch

from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.sample import SampleSet
from tests import reference
from tests.harness import assemble, own_pieces

# A small eps would turn the rounding in a nearly zero gradient into whole steps.
ADAMW = {"lr": 3e-3, "eps": 1e-4}
OPTIM = [f"optim.{key}={value}" for key, value in ADAMW.items()]
LORA = ["lora.rank=4", "lora.alpha=12"]


class RankSteps(NamedTuple):
    initial: list  # This rank's pieces of the trained weights.
    metrics: list
    gradients: list
    sampled: list  # Each step's completions as rows, if it has any.


def three_steps(engine):
    """Six rows a step, in the file's order."""
    from nemo_like.training.ranks import make_algorithm

    algorithm, dataset = make_algorithm(engine.job, 3), engine.job.corpus.train
    assert not engine.models.frozen, "No second copy of the model is to be held."
    if engine.config.algorithm.needs.reference_logprobs:
        algorithm.context.reference.score_all(engine.model, dataset)
    result = RankSteps(own_pieces(engine, "weight"), [], [], [])
    for step, rows in enumerate(reference.in_batches(range(len(dataset)), 6), 1):
        data = algorithm.collect(list(rows), step, engine.models).data
        engine.trainer.begin_step(ADAMW["lr"])
        algorithm.update(data, engine.models, engine.trainer)
        result.metrics.append(engine.trainer.end_step().log.reduced())
        result.gradients.append(own_pieces(engine, "grad"))
        if isinstance(data[0], SampleSet):
            result.sampled.append(_sampled_rows(data))
    return result


def _sampled_rows(sets):
    samples = [one.sample for group in sets for one in group.samples if one.owner == own_rank()]
    rows = [{"input_ids": one.input_ids.tolist(), "labels": one.labels.tolist()} for one in samples]
    return [row for held in from_all_ranks(rows) for row in held]


def assert_trains_like_plain_torch(ranks, folder, batches, loss):
    """`ranks` has what `three_steps` gave on each rank. `loss` takes a model and a batch."""
    model = reference.load(folder)
    initial = assemble(rank.initial for rank in ranks)
    if any("lora_" in name for name in initial):
        adapters = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    trained = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            trained[re.sub(r"base_model\.model\.|\.default", "", name)] = weight
    with torch.no_grad():
        for name, weight in trained.items():
            if "lora_" in name:
                weight.copy_(initial[name])

    history = []
    for step, values in enumerate(reference.each_step(model, batches, loss=loss, **ADAMW)):
        history.append(values)
        expected = {name: weight.grad for name, weight in trained.items()}
        reference.assert_same_tensors(assemble(rank.gradients[step] for rank in ranks), expected)
    assert len(history) == 3
    reference.assert_same_history(ranks[0].metrics, history)

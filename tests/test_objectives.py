"""Each objective on fixed rollouts, against plain torch and against TRL."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import cycle

import numpy as np
import pytest
import torch

from nemo_like.algorithms.grpo.advantages import group_advantages
from nemo_like.algorithms.grpo.algorithm import make_updates, place_minibatch
from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.algorithms.grpo.loss import clipped_objective
from nemo_like.collectives import from_all_ranks
from nemo_like.interfaces import Targets, TargetValues
from nemo_like.rollout.groups import Group
from tests import reference
from tests.harness import assemble, compose, layout, on_ranks, own_pieces, trajectory

MOST_NEW = 12
COMMON = [f"algorithm.max_new_tokens={MOST_NEW}", "algorithm.temperature=0.8"]
EXTRAS = "dual_clip=1.1 importance_cap=1.2 kl_coef=0.2 entropy_coef=0.1 mask_truncated=true"
OBJECTIVES = {
    "grpo": ["algorithm=grpo", "algorithm.kl_coef=0.2"],
    "dapo": ["algorithm=dapo"],
    "dr_grpo": ["algorithm=dr_grpo"],
    "gspo": ["algorithm=gspo", "algorithm.clip_low=0.05", "algorithm.clip_high=0.08"],
    "extras": ["algorithm=grpo", *(f"algorithm.{item}" for item in EXTRAS.split())],
}
TRL_SETTINGS = {
    "grpo": {"loss_type": "grpo", "use_bias_correction_kl": False},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 0.05,
        "epsilon_high": 0.08,
    },
}


class Fixed:
    """Three groups of four, one of them without signal, and logprobs from drifted policies."""

    def __init__(self, model_dir):
        rng, model = np.random.default_rng(0), reference.load(model_dir)
        self.groups, self.rows, self.drifted = [], [], defaultdict(list)
        for prompt, rewards in [(23, [1, 0, 0, 0.5]), (5, [0.35] * 4), (14, [0, 2, np.nan, 1])]:
            ids, trajectories = rng.integers(3, 101, prompt).tolist(), []
            for length in rng.permutation([1, 7, 11, MOST_NEW]):
                tokens = rng.integers(3, 101, length).tolist()
                self.rows.append({"input_ids": ids + tokens, "labels": [-100] * prompt + tokens})
                exact = reference.logprobs(model, self.rows[-1], 0.8).detach()
                for name in ("old", "reference", "sampler"):
                    self.drifted[name].append(
                        exact + torch.tensor(rng.normal(0, 0.3, length)).float()
                    )
                sampler = self.drifted["sampler"][-1].tolist()
                trajectories.append(trajectory(ids, tokens, sampler, length == MOST_NEW))
            self.groups.append(Group(0, trajectories, np.array(rewards)))

    def advantages(self, name):
        for group in self.groups:
            rewards = torch.tensor(group.rewards)
            if name == "dapo":
                lengths = torch.tensor([one.completion_length for one in group.trajectories])
                rewards = rewards - (lengths - 0.8 * MOST_NEW).clamp(min=0) / (0.2 * MOST_NEW)
            scored = rewards[~rewards.isnan()]
            spread = 1 if name == "dr_grpo" else scored.std() + 1e-4
            yield from ((rewards - scored.mean()) / spread).nan_to_num().tolist()

    def plain_loss(self, name, model):
        low, high = {"dapo": (0.2, 0.28), "gspo": (0.05, 0.08)}.get(name, (0.2, 0.2))
        losses = []
        for index, advantage in enumerate(self.advantages(name)):
            old, frozen, sampler = (self.drifted[k][index] for k in ("old", "reference", "sampler"))
            table, tokens = reference.distributions(model, self.rows[index], 0.8)
            new = table[range(len(tokens)), tokens]
            ratio = (new - old).mean().exp().expand_as(new) if name == "gspo" else (new - old).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
            if name == "extras":
                if len(tokens) == MOST_NEW:
                    continue
                gain = gain.clamp(min=1.1 * advantage) if advantage < 0 else gain
                gain = gain * (old - sampler).exp().clamp(max=1.2) - 0.1 * (
                    table.exp() * table
                ).sum(1)
            if name in ("grpo", "extras"):
                gain = gain - 0.2 * ((frozen - new).exp() - (frozen - new) - 1)
            losses.append(-gain)
        if name == "dapo":
            return torch.cat(losses).mean()
        if name == "dr_grpo":
            return torch.cat(losses).sum() / (len(losses) * MOST_NEW)
        return torch.stack([loss.mean() for loss in losses]).mean()


@pytest.fixture(scope="module")
def fixed(model_dir):
    return Fixed(model_dir)


def as_if_sampled(groups, topology):
    """The replicas own the groups in turn, and none has another's tokens."""
    by_rank = from_all_ranks((topology.leads_weights, topology.replicas.rank()))
    owners = [(rank, replica) for rank, (leads, replica) in enumerate(by_rank) if leads]
    sampled = []
    for group, (owner, replica) in zip(groups, cycle(owners)):
        trajectories = []
        for whole in group.trajectories:
            sample = whole.sample if replica == topology.replicas.rank() else None
            trajectories.append(replace(whole, owner=owner, sample=sample))
        sampled.append(replace(group, trajectories=trajectories))
    return sampled


def _each_objective(fixed, configs, engine):
    groups = as_if_sampled(fixed.groups, engine.topology)
    results = {}
    for name, config in configs.items():
        minibatch = place_minibatch(config, groups, engine.trainer)
        batch, inputs = minibatch.batch, minibatch.inputs
        for key in ("old", "reference"):
            held = {}
            for number in batch.own_samples:
                held[number] = fixed.drifted[key][number][: batch.target_counts[number]].numpy()
            inputs[key] = TargetValues(batch, held)
        engine.trainer.begin_step(lr=0.0)
        metrics = engine.trainer.update(batch, minibatch.objective, inputs)
        results[name] = metrics, own_pieces(engine, "grad")
    return results


@pytest.mark.parametrize(
    "settings",
    ["tp=2 cp=2", "pp=2 dp=2", "dp=1 packing.max_tokens=40", "dp=1 packing.share_prompts=false"],
)
def test_loss_and_gradient_equal_plain_torch(base, fixed, model_dir, device, settings):
    configs = {name: compose(*items, *COMMON).algorithm for name, items in OBJECTIVES.items()}
    overrides = [*base, f"device={device}", "optim.clip_grad=0", "data.max_length=40"]
    overrides += ["packing.max_tokens=128", *layout(settings)]
    ranks = on_ranks(partial(_each_objective, fixed, configs), *overrides)
    model = reference.load(model_dir)
    for name in OBJECTIVES:
        metrics, loss = ranks[0][name][0], fixed.plain_loss(name, model)
        assert metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6), name
        assert 0 < metrics["train/clip_fraction"] < 1
        gradients = assemble([rank[name][1] for rank in ranks])
        reference.assert_same_tensors(gradients, reference.gradients(model, loss))
    # The comparisons above cover sharing (less is computed), and skipping (less again).
    everything, skipping = (ranks[0][name][0] for name in ("grpo", "dr_grpo"))
    assert everything["train/tokens"] == skipping["train/tokens"]
    assert skipping["train/computed_tokens"] < everything["train/computed_tokens"]
    shared = everything["train/computed_tokens"] < everything["train/tokens"]
    assert shared == ("share_prompts" not in settings)


@pytest.mark.parametrize("name", TRL_SETTINGS)
def test_the_plain_version_equals_trl(fixed, model_dir, tmp_path, name):
    import trl
    from datasets import Dataset

    from nemo_like.models.tiny import byte_tokenizer

    model, pad = (
        reference.load(model_dir),
        partial(torch.nn.utils.rnn.pad_sequence, batch_first=True),
    )
    shared = {"temperature": 0.8, "max_completion_length": MOST_NEW, "use_cpu": True, "bf16": False}
    config = trl.GRPOConfig(tmp_path, gradient_checkpointing=False, **shared, **TRL_SETTINGS[name])
    data = Dataset.from_list([{"prompt": "x"}])
    trainer = trl.GRPOTrainer(model, len, config, data, processing_class=byte_tokenizer())
    trainer.beta, trainer.current_gradient_accumulation_steps = 0.2 * (name == "grpo"), 1
    trajectories = [one for group in fixed.groups for one in group.trajectories]
    prompts = [torch.tensor(t.sample.input_ids[: t.prompt_length]).long() for t in trajectories]
    completions = [torch.tensor(one.completion_ids) for one in trajectories]
    inputs = {
        "prompt_ids": pad(prompts, padding_side="left"),
        "prompt_mask": pad(list(map(torch.ones_like, prompts)), padding_side="left"),
        "completion_ids": pad(completions),
        "completion_mask": pad(list(map(torch.ones_like, completions))),
        "advantages": torch.tensor(list(fixed.advantages(name))),
        "old_per_token_logps": pad(fixed.drifted["old"]),
        "ref_per_token_logps": pad(fixed.drifted["reference"]),
        "num_items_in_batch": torch.tensor(sum(map(len, completions))),
    }
    theirs, ours = trainer.compute_loss(model.train(), inputs), fixed.plain_loss(name, model)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-4, abs=1e-6)
    reference.assert_same_tensors(*(reference.gradients(model, loss) for loss in (ours, theirs)))


def test_advantages():
    assert group_advantages(np.full(8, 0.35)).tolist() == [0] * 8
    assert group_advantages(np.array([1.0])).tolist() == [0]
    assert group_advantages(np.array([1, np.nan, 1, np.inf])).tolist() == [0] * 4
    assert abs(group_advantages(np.array([0.35] * 7 + [0]))).max() < 8**0.5


def test_a_leave_one_out_baseline_is_made_of_the_other_scored_completions():
    rng = np.random.default_rng(0)
    for size in rng.integers(2, 9, 200):
        rewards = torch.tensor(rng.choice([0, 0.35, 1], size))
        others = rewards.expand(size, size)[~torch.eye(size, dtype=torch.bool)].view(size, -1)
        expected = rewards - others.mean(1)
        with_unscored = np.insert(rewards.numpy(), 1, np.nan)
        for scale in (False, True):
            if scale and size > 2:
                spread = others.std(1)
                expected = torch.where(spread > 1e-9, expected / (spread + 1e-4), expected)
            got = group_advantages(with_unscored, scale, "leave_one_out")
            np.testing.assert_allclose(got, np.insert(expected.numpy(), 1, 0), atol=1e-12)


@pytest.mark.parametrize("nearly", [0.1 + 0.2, np.float32(0.3)])
def test_rounding_among_the_others_does_not_blow_up_a_leave_one_out_advantage(nearly):
    got = group_advantages(np.array([1, 0.3, 0.3, nearly]), True, "leave_one_out")
    expected = group_advantages(np.array([1, 0.3, 0.3, 0.3]), True, "leave_one_out")
    np.testing.assert_allclose(got, expected, rtol=1e-6)


@pytest.mark.parametrize("ratio", ["token", "sequence"])
@pytest.mark.parametrize("weight", [0.0, 1.0])
@pytest.mark.parametrize("gap", [100.0, -100.0])
def test_a_huge_log_ratio_stays_finite(ratio, weight, gap):
    logprobs = torch.full((2,), -100.0, requires_grad=True)
    far = logprobs.detach() + gap
    inputs = {"advantage": torch.tensor([1.0, -1.0]), "weight": torch.full((2,), weight)}
    inputs |= {"old": far, "reference": far, "sampler": far - gap * 2}
    objective = clipped_objective(GrpoConfig(ratio=ratio, kl_coef=1, importance_cap=2), 2)
    terms = objective.terms(Targets(logprobs, None, inputs, torch.arange(2), torch.arange(2)))
    terms["train/loss"].backward()
    assert torch.stack(list(terms.values())).isfinite().all() and logprobs.grad.isfinite().all()


def _updates_without_signal(fixed, engine):
    def weights():
        return torch.cat([piece.data.flatten() for piece, _ in engine.optimizer.pieces("weight")])

    moved = []
    truncated = [trajectory([7] * 23, [5] * 3, truncated=True)] * 2
    cut_off = Group(0, truncated, rewards=np.array([0.0, 1.0]))
    for groups in (fixed.groups, fixed.groups[1:2], [cut_off]):
        before = weights()
        sampled = as_if_sampled(groups, engine.topology)
        engine.trainer.begin_step(lr=1e-3)
        make_updates(GrpoConfig(mask_truncated=True), sampled, engine.models, engine.trainer)
        metrics = engine.trainer.end_step().log.reduced()
        moved.append(
            (metrics["train/loss"], metrics["train/grad_norm"], not before.equal(weights()))
        )
    return moved


def test_skipping_everything_is_a_zero_gradient_and_masking_everything_is_no_update(base, fixed):
    _, skipped, masked = on_ranks(partial(_updates_without_signal, fixed), *base, "parallel.pp=2")[
        0
    ]
    assert skipped == (0, 0, True)  # Adam's momentum carries on, as it would without skipping.
    assert masked == (0, 0, False)

"""From an algorithm's samples to this rank's microbatches.

The plan needs only lengths, which every rank knows, so all ranks compute the same one without
talking. The tokens then travel to where the plan puts them, and stay there for every pass over the
batch.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from nemo_like.collectives import is_same_on_all_ranks
from nemo_like.engine.delivery import deliver
from nemo_like.engine.microbatches import GlobalBatch, process_global_batch
from nemo_like.engine.topology import Topology
from nemo_like.errors import UserError
from nemo_like.interfaces import TargetValues
from nemo_like.metrics import MetricLog, Metrics
from nemo_like.planning.bundles import Bundle, Bundler
from nemo_like.planning.packing import Packing
from nemo_like.planning.planner import Planner
from nemo_like.planning.prefixes import common_prefixes
from nemo_like.sample import Sample, Samples, SampleSet, Tokens, Trajectory

Microbatches = list[list[Bundle]]  # In running order, each with its bundles.


@dataclass(frozen=True, eq=False)
class PlacedBatch:
    """See `nemo_like.interfaces.Batch`."""

    data: GlobalBatch
    microbatches: Microbatches  # This DP rank's.
    packing: Packing
    needed_targets: int = 0  # On all ranks together.
    own_computed_tokens: int = 0  # On this DP rank, after sharing prefixes.
    own_flops: float = 0  # Of this DP rank's forward and backward passes.
    # The metrics that count once, however many updates are made from the batch.
    description: MetricLog = field(default_factory=MetricLog)

    @property
    def target_counts(self) -> Sequence[int]:
        return self.data.target_counts

    @property
    def global_valid_seqs(self) -> int:
        return self.data.global_valid_seqs

    @property
    def global_valid_toks(self) -> int:
        return self.data.global_valid_toks

    @property
    def sampler_logprobs(self) -> TargetValues:
        held = {}
        for number, sample in self.data.samples.items():
            if sample.sampler_logprobs is None:
                raise ValueError(f"Sample {number} was not sampled, so it has no sampler logprobs.")
            held[number] = sample.sampler_logprobs
        return TargetValues(self, held)

    @property
    def own_samples(self) -> list[int]:
        """The numbers of this DP rank's samples, in running order."""
        return _samples_in(self.microbatches)


@dataclass(frozen=True)
class BatchScheduler:
    planner: Planner
    topology: Topology
    shares_prefixes: bool
    counts_every_token: bool  # A router's loss does, so no token may be skipped or shared.
    trains_all_weights: bool
    # With LongRoPE, a prefix has other values in a sample that is longer than the model's switch.
    rope_switches: Sequence[int] = ()  # The policy's and the teacher's, if they have one.

    def place(
        self, items: Samples, needed: Sequence[int] | None = None, quick: bool = False
    ) -> PlacedBatch:
        """`quick` skips the planner's search, which a single forward pass would not repay."""
        samples, sets = _number_samples(items)
        data = process_global_batch(samples)
        if needed is None:
            needed = range(len(samples))
        _check_needed(needed, len(samples))
        _require_same_samples(samples, data, sets, needed)
        started = time.perf_counter()
        wanted = set(range(len(samples)) if self.counts_every_token else needed)
        bundler, bundles = self._bundles(data, sets, wanted)
        description = MetricLog()
        ranks = self._plan(bundler, bundles, description, quick)
        description.add({"time/plan_wait_s": time.perf_counter() - started}, "sum")
        _describe(data, ranks, description)

        dp_ranks: dict[int, int] = {}
        for dp_rank, microbatches in enumerate(ranks):
            dp_ranks |= dict.fromkeys(_samples_in(microbatches), dp_rank)
        held = deliver(samples, dp_ranks, self.topology)
        _check_prefixes(sets, held)
        microbatches = ranks[self.topology.dp.rank()]
        if self._shares:
            for microbatch in microbatches:
                self._share_common_prefixes(microbatch, held, bundler.prefixes)
        computed_tokens, flops = self._work_of(microbatches, bundler)
        return PlacedBatch(
            data=replace(data, samples=held, prefixes=bundler.prefixes),
            microbatches=microbatches,
            packing=self.planner.packing,
            needed_targets=sum(data.target_counts[number] for number in needed),
            own_computed_tokens=computed_tokens,
            own_flops=flops,
            description=description,
        )

    @property
    def _shares(self) -> bool:
        return self.shares_prefixes and not (self.planner.packing.padded or self.counts_every_token)

    def _switches_passed(self, length: int) -> int:
        """Only samples for which this is equal can share a prefix."""
        return sum(length > switch for switch in self.rope_switches)

    def _bundles(
        self, data: GlobalBatch, sets: dict[Bundle, SampleSet], wanted: set[int]
    ) -> tuple[Bundler, list[Bundle]]:
        """The items to plan, each of which goes whole into one microbatch."""
        prefixes = [0] * len(data.lengths)
        bundles: list[Bundle] = []
        unsplittable = set()
        # The other partitions are defined on single samples.
        plans_groups = self._shares and self.planner.partition == "balanced"
        for members, sample_set in sets.items():
            if wanted.isdisjoint(members):
                continue
            passed = {self._switches_passed(data.lengths[number]) for number in members}
            prefix = sample_set.prefix if self._shares and len(passed) == 1 else 0
            for number in members:
                prefixes[number] = prefix
            wanted_members = tuple(filter(wanted.__contains__, members))
            if sample_set.together:
                bundles.append(members)
                unsplittable.add(members)
            elif plans_groups and prefix:
                bundles.append(wanted_members)
            else:
                bundles += [(number,) for number in wanted_members]
        planner = self.planner
        bundler = Bundler(
            data.lengths, data.target_counts, prefixes, planner.packing, planner.cost, unsplittable
        )
        return bundler, bundler.bundle(bundles, planner.dp, planner.pipeline.pp)

    def _plan(
        self, bundler: Bundler, bundles: list[Bundle], description: MetricLog, quick: bool
    ) -> list[Microbatches]:
        """Each DP rank's microbatches."""
        planner = self.planner
        lengths = [bundler.tokens(bundle) for bundle in bundles]
        targets = [bundler.target_count(bundle) for bundle in bundles]
        if (longest := max(lengths, default=0)) > planner.packing.max_tokens:
            raise UserError(
                f"packing.max_tokens={planner.packing.max_tokens} cannot hold the {longest} tokens "
                "that the algorithm needs in one microbatch. Raise it, or have the algorithm "
                "declare `together` in its needs."
            )
        costs = None
        if any(len(bundle) > 1 for bundle in bundles):
            costs = [bundler.cost(bundle) for bundle in bundles]
            planner = replace(planner, packing=bundler.packing_of_bundles)
        plan = planner.plan(lengths, targets, costs, quick=quick)
        description.add(planner.metrics(plan, lengths, targets, costs), "mean")
        ranks = []
        for rank in plan:
            ranks.append([[bundles[item] for item in microbatch] for microbatch in rank])
        return ranks

    def _share_common_prefixes(
        self, microbatch: list[Bundle], held: dict[int, Sample], prefixes: list[int]
    ) -> None:
        """Bundle the single samples that happen to begin alike, as with one system prompt.

        This changes `microbatch` and `prefixes`. It only removes tokens, so the microbatch fits.
        """
        by_switches: list[dict[int, Tokens]] = [{} for _ in range(len(self.rope_switches) + 1)]
        for bundle in microbatch:
            if len(bundle) == 1:
                input_ids = held[bundle[0]].input_ids
                by_switches[self._switches_passed(len(input_ids))][bundle[0]] = input_ids
        microbatch[:] = [bundle for bundle in microbatch if len(bundle) > 1]
        for singles in by_switches:
            for bundle, prefix in common_prefixes(singles, self.planner.packing.multiple).items():
                microbatch.append(bundle)
                for number in bundle:
                    prefixes[number] = prefix

    def _work_of(self, microbatches: Microbatches, bundler: Bundler) -> tuple[int, float]:
        """The tokens that are computed, and the FLOPs of their forward and backward passes."""
        tokens = targets = 0
        forward_flops: float = 0
        for microbatch in microbatches:
            for bundle in microbatch:
                tokens += sum(bundler.segments(bundle))
                targets += bundler.target_count(bundle)
                forward_flops += bundler.cost(bundle)
        flops = 3 * forward_flops
        if not self.trains_all_weights:  # Frozen weights get no gradient.
            flops -= self.planner.cost.per_token * tokens + self.planner.cost.per_target * targets
        return tokens, flops


def _number_samples(items: Samples) -> tuple[list[Sample | Trajectory], dict[Bundle, SampleSet]]:
    """All the samples in order, and each set by its samples' numbers. A lone sample is a set."""
    samples: list[Sample | Trajectory] = []
    sets = {}
    for item in items:
        sample_set = item if isinstance(item, SampleSet) else SampleSet([item])
        if any(len(sample) <= sample_set.prefix for sample in sample_set.samples):
            raise ValueError(f"A sample has no token after its prefix of {sample_set.prefix}.")
        first = len(samples)
        samples += sample_set.samples
        sets[tuple(range(first, len(samples)))] = sample_set
    return samples, sets


def _check_needed(needed: Sequence[int], sample_count: int) -> None:
    """A mask would pass for the numbers 0 and 1, and all other samples would go untrained."""
    is_mask = np.asarray(needed).dtype == bool
    if is_mask or len(np.intersect1d(needed, range(sample_count))) < len(needed):
        raise ValueError(
            f"`needed` must list distinct sample numbers, each below {sample_count}. For a mask, "
            "pass np.flatnonzero(mask)."
        )


def require_same_on_all_ranks(what: str, numbers: Sequence[float] | NDArray[np.floating]) -> None:
    """Ranks that disagreed would wait for tokens that never come, or add up unrelated gradients."""
    if not is_same_on_all_ranks(np.asarray(numbers, np.float64).tobytes()):
        raise UserError(
            f"The algorithm chose different {what} on different ranks. Have it decide only by what "
            "all ranks know, such as rewards and lengths, and seed its randomness from the seed."
        )


def _require_same_samples(
    samples: Sequence[Sample | Trajectory],
    data: GlobalBatch,
    sets: dict[Bundle, SampleSet],
    needed: Sequence[int],
) -> None:
    numbers: list[float] = [*data.lengths, *data.target_counts, *needed]
    for members, sample_set in sets.items():
        numbers += [len(members), sample_set.prefix, sample_set.together]
    for sample in samples:
        if isinstance(sample, Trajectory):  # Its entropy tells it from others of the same length.
            numbers += [sample.owner, sample.entropy]
    require_same_on_all_ranks("samples", numbers)


def _samples_in(microbatches: Microbatches) -> list[int]:
    numbers: list[int] = []
    for microbatch in microbatches:
        for bundle in microbatch:
            numbers += bundle
    return numbers


def _check_prefixes(sets: dict[Bundle, SampleSet], held: dict[int, Sample]) -> None:
    """A prefix that is not really shared would silently train on the wrong context."""
    for members, sample_set in sets.items():
        if not sample_set.prefix:
            continue
        here = [number for number in members if number in held]
        starts = [held[number].input_ids[: sample_set.prefix] for number in here]
        if not all(np.array_equal(start, starts[0]) for start in starts[1:]):
            raise ValueError(f"Samples {here} differ within their prefix of {sample_set.prefix}.")


def _describe(data: GlobalBatch, ranks: list[Microbatches], description: MetricLog) -> None:
    totals: Metrics = {
        "train/tokens": sum(data.lengths),
        "train/target_tokens": data.global_valid_toks,
        "train/valid_sequences": data.global_valid_seqs,
    }
    description.add(totals, "sum")
    for dp_rank, microbatches in enumerate(ranks):
        lengths = [data.lengths[number] for number in _samples_in(microbatches)]
        description.add({f"max_seq_in_batch/dp_rank_{dp_rank}": max(lengths, default=0)}, "max")
        description.add({f"tokens/dp_rank_{dp_rank}": sum(lengths)}, "sum")

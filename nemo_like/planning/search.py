"""Improves a plan by small random changes, each judged by simulating the ranks that it touches.

The candidates of `balanced.py` come from rules of thumb, and leave stalls and imbalance that only a
simulation shows. Each trial here tries one of three changes, and keeps it unless it does harm:

- trade: give a sample to a faster rank, perhaps in exchange for a cheaper one;
- reorder: move a microbatch to another position in its rank's order;
- repack: move a sample to another microbatch of its rank, or swap two samples.
"""

import random
from typing import NamedTuple

from nemo_like.planning.pipeline import Durations
from nemo_like.planning.workload import Microbatches, Plan, Workload

_TRIAL_EFFORT = 150  # Drawing up a change takes about as long as simulating this many passes.
_PATIENCE = 12  # The search gives up after this many failed trials in a row for each sample.
_MIN_GAIN = 1e-9  # A smaller relative gain is only rounding.

# A random number between 0 and 1 chooses the change. Below the first limit it is a trade, below the
# second a reorder, and otherwise a repack.
_TRADE_BELOW = 0.25
_TRADE_BELOW_WITHOUT_PIPELINE = 0.9  # The order of the microbatches makes no difference there.
_REORDER_BELOW = 0.4

# Another chooses the repack: into a new microbatch, into an existing one, or a swap.
_NEW_MICROBATCH_BELOW = 0.1
_SWAP_ABOVE = 0.45

# A trade must lower the sum of the two ranks' times, each raised to this power. A high power puts
# the slower rank first, but refuses a tiny gain for it that costs the other rank a lot.
_TRADE_POWER = 16


class _RankPlan(NamedTuple):
    """One rank's part of the plan. A trial builds a new one, so a failed trial needs no undoing."""

    microbatches: Microbatches
    durations: list[Durations]  # Kept so that a trial prices only the microbatches that it changes.
    time: float


class LocalSearch:
    """The methods for the three changes return whether they improved the plan."""

    def __init__(self, work: Workload, plan: Plan, rng: random.Random) -> None:
        self._work = work
        self._random = rng.random
        self._effort_spent = 0
        self._ranks = []
        for microbatches in plan:
            durations = list(map(work.durations, microbatches))
            self._ranks.append(self._simulate(microbatches, durations))
        self._sort_ranks()

    def run(self, effort: float) -> Plan:
        """Searches until it has spent `effort` or is stuck. The slowest rank never gets slower."""
        trade_below = _TRADE_BELOW if self._work.pipeline.pp > 1 else _TRADE_BELOW_WITHOUT_PIPELINE
        max_failures = _PATIENCE * len(self._work.costs)
        dp = len(self._ranks)
        failures = 0
        while self._effort_spent < effort and failures < max_failures:
            self._effort_spent += _TRIAL_EFFORT
            # A power of a random number is mostly near 0, so this picks mostly slow ranks. The
            # others need trials too, since they can take on more work once they are faster.
            position = int(dp * self._random() ** 3)
            rank = self._slowest_first[position]
            faster_ranks = dp - 1 - position
            choice = self._random()
            if not self._ranks[rank].microbatches:
                improved = False
            elif choice < trade_below and faster_ranks:
                from_fastest = int(faster_ranks * self._random() ** 2)
                improved = self._trade(rank, self._slowest_first[-1 - from_fastest])
            elif choice < _REORDER_BELOW:
                improved = self._reorder(rank)
            else:
                improved = self._repack(rank)
            if improved:
                failures = 0
            else:
                failures += 1
        return [rank_plan.microbatches for rank_plan in self._ranks]

    def _trade(self, slow_rank: int, fast_rank: int) -> bool:
        """Gives a sample to a faster rank, perhaps in exchange for a cheaper one."""
        slow = self._ranks[slow_rank]
        fast = self._ranks[fast_rank]
        source_position = self._random_index(len(slow.microbatches))
        target_position = self._random_index(len(fast.microbatches))
        source = slow.microbatches[source_position]
        target = fast.microbatches[target_position] if fast.microbatches else []

        sample = source[self._random_index(len(source))]
        # Bubbles aside, moving this much cost would make the two ranks finish together.
        cost_to_move = (slow.time - fast.time) / self._work.ideal_time(2)
        returned = self._best_exchange(sample, target, cost_to_move)
        source, target = _exchange(source, target, sample, returned)
        if not (self._work.fits(source) and self._work.fits(target)):
            return False

        new_fast = self._with_microbatches(fast, {target_position: target})
        if new_fast.time >= slow.time:
            return False
        new_slow = self._with_microbatches(slow, {source_position: source})
        if new_slow.time > slow.time:
            return False
        # Times are taken relative to the slow rank's, so that their powers cannot overflow.
        before = 1 + (fast.time / slow.time) ** _TRADE_POWER
        after = (new_slow.time / slow.time) ** _TRADE_POWER
        after += (new_fast.time / slow.time) ** _TRADE_POWER
        if after >= before:
            return False

        self._ranks[slow_rank] = new_slow
        self._ranks[fast_rank] = new_fast
        self._sort_ranks()
        return True

    def _best_exchange(self, sample: int, offered: list[int], cost_to_move: float) -> int | None:
        """Which cheaper sample to take back, if any, to move as near `cost_to_move` as possible."""
        costs = self._work.costs
        cost = costs[sample]
        best = None
        best_error = abs(cost - cost_to_move)
        for other in offered:
            if costs[other] < cost:
                error = abs(cost - costs[other] - cost_to_move)
                if error < best_error:
                    best, best_error = other, error
        return best

    def _reorder(self, rank: int) -> bool:
        """Moves a microbatch to another position in the running order."""
        current = self._ranks[rank]
        old_position, new_position = self._two_positions(len(current.microbatches))
        if old_position == new_position:
            return False
        microbatches = current.microbatches.copy()
        durations = current.durations.copy()
        microbatches.insert(new_position, microbatches.pop(old_position))
        durations.insert(new_position, durations.pop(old_position))
        return self._keep_unless_slower(rank, self._simulate(microbatches, durations))

    def _repack(self, rank: int) -> bool:
        """Moves a sample to another microbatch or to a new one, or swaps two samples."""
        current = self._ranks[rank]
        choice = self._random()
        source_position, target_position = self._two_positions(len(current.microbatches))
        source = current.microbatches[source_position]
        sample = source[self._random_index(len(source))]

        if choice < _NEW_MICROBATCH_BELOW or source_position == target_position:
            target_position += self._random_index(2)  # Just before or just after the target.
            current = self._with_empty_microbatch(current, target_position)
            if source_position >= target_position:
                source_position += 1
        target = current.microbatches[target_position]

        returned = None
        if target and choice > _SWAP_ABOVE:
            returned = target[self._random_index(len(target))]
        source, target = _exchange(source, target, sample, returned)
        if not (self._work.fits(source) and self._work.fits(target)):
            return False
        changes = {source_position: source, target_position: target}
        return self._keep_unless_slower(rank, self._with_microbatches(current, changes))

    def _keep_unless_slower(self, rank: int, candidate: _RankPlan) -> bool:
        """An equal time is no improvement, but keeping it lets the search cross a plateau."""
        old_time = self._ranks[rank].time
        if candidate.time > old_time:
            return False
        self._ranks[rank] = candidate
        improved = candidate.time < old_time * (1 - _MIN_GAIN)
        if improved:
            self._sort_ranks()
        return improved

    def _with_empty_microbatch(self, rank_plan: _RankPlan, position: int) -> _RankPlan:
        """A copy with a new microbatch for the caller to fill. It is not simulated until then."""
        microbatches = rank_plan.microbatches.copy()
        durations = rank_plan.durations.copy()
        microbatches.insert(position, [])
        durations.insert(position, self._work.empty_durations)
        return _RankPlan(microbatches, durations, rank_plan.time)

    def _with_microbatches(self, rank_plan: _RankPlan, changes: dict[int, list[int]]) -> _RankPlan:
        """A simulated copy with new microbatches at these positions. Empty ones are removed."""
        microbatches = rank_plan.microbatches.copy()
        durations = rank_plan.durations.copy()
        # Going from last to first, a removal cannot shift a position that is still to change.
        for position in sorted(changes, reverse=True):
            microbatch = changes[position]
            if not microbatch:
                del microbatches[position]
                del durations[position]
            elif position < len(microbatches):
                microbatches[position] = microbatch
                durations[position] = self._work.durations(microbatch)
            else:  # An idle rank gets its first microbatch.
                microbatches.append(microbatch)
                durations.append(self._work.durations(microbatch))
        return self._simulate(microbatches, durations)

    def _simulate(self, microbatches: Microbatches, durations: list[Durations]) -> _RankPlan:
        self._effort_spent += len(durations) * self._work.passes_per_microbatch
        return _RankPlan(microbatches, durations, self._work.simulate(durations))

    def _sort_ranks(self) -> None:
        times = [rank_plan.time for rank_plan in self._ranks]
        self._slowest_first = sorted(range(len(times)), key=times.__getitem__, reverse=True)

    def _random_index(self, count: int) -> int:
        """Like `randrange`, but faster, and 0 for a count of 0."""
        return int(self._random() * count)

    def _two_positions(self, count: int) -> tuple[int, int]:
        """Two positions that are usually near each other. They differ unless `count` is 1."""
        first = self._random_index(count)
        distance = 1 + int((count - 1) * self._random() ** 3)
        if self._random() >= 0.5:
            distance = -distance
        return first, (first + distance) % count


def _exchange(
    source: list[int], target: list[int], sample: int, returned: int | None
) -> tuple[list[int], list[int]]:
    """Copies of two microbatches, with `sample` moved to the target and `returned` moved back."""
    source = source.copy()
    target = target.copy()
    source.remove(sample)
    target.append(sample)
    if returned is not None:
        target.remove(returned)
        source.append(returned)
    return source, target

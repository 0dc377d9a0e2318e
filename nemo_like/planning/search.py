"""Improving a plan by small random changes, each judged by simulating the ranks that it touches."""

import random
from typing import NamedTuple

from nemo_like.planning.pipeline import Durations
from nemo_like.planning.workload import Microbatches, Plan, Workload

_TRIAL_EFFORT = 150  # Drawing up a change takes about as long as simulating this many passes.
_PATIENCE = 12  # Fruitless trials in a row, for each sample, before the search gives up.


class _Rank(NamedTuple):
    microbatches: Microbatches
    durations: list[Durations]
    time: float


class Search:
    def __init__(self, work: Workload, plan: Plan, rng: random.Random) -> None:
        self._work, self._random, self._effort = work, rng.random, 0
        self._ranks = [self._timed(rank, list(map(work.durations, rank))) for rank in plan]
        self._sort()

    def run(self, effort: float) -> Plan:
        """`effort` counts simulated passes. The slowest rank never gets slower."""
        fruitless, pipelined = 0, self._work.pipeline.pp > 1
        while self._effort < effort and fruitless < _PATIENCE * len(self._work.costs):
            self._effort += _TRIAL_EFFORT
            # Mostly the slow ranks, but the others must get faster too, to take work from them.
            place = int(len(self._order) * self._random() ** 3)
            rank, kind = self._order[place], self._random()
            if not self._ranks[rank].microbatches:
                gained = False
            elif kind < (0.25 if pipelined else 0.9) and place + 1 < len(self._order):
                faster = len(self._order) - 1 - place
                gained = self._trade(rank, self._order[-1 - int(faster * self._random() ** 2)])
            elif kind < 0.4:
                gained = self._reorder(rank)
            else:
                gained = self._repack(rank)
            fruitless = 0 if gained else fruitless + 1
        return [rank.microbatches for rank in self._ranks]

    def _trade(self, slow: int, fast: int) -> bool:
        """Give a sample to a faster rank, maybe for a cheaper one."""
        giver, taker, costs = self._ranks[slow], self._ranks[fast], self._work.costs
        source, target = self._below(len(giver.microbatches)), self._below(len(taker.microbatches))
        given = giver.microbatches[source]
        taken = taker.microbatches[target] if taker.microbatches else []
        # Without a bubble, moving this much cost would make the two ranks level.
        level = (giver.time - taker.time) / self._work.ideal_time(2)
        index = given[self._below(len(given))]
        back = min(
            [[], *([other] for other in taken if costs[other] < costs[index])],
            key=lambda back: abs(costs[index] - self._work.total(back) - level),
        )
        given, taken = _exchanged(given, [index], back), _exchanged(taken, back, [index])
        if not (self._work.fits(given) and self._work.fits(taken)):
            return False
        heavier = self._changed(taker, {target: taken})
        if heavier.time >= giver.time:
            return False
        lighter = self._changed(giver, {source: given})
        # A high power favours the slower rank, but not at any price to the other.
        before, *after = ((rank.time / giver.time) ** 16 for rank in (taker, lighter, heavier))
        if lighter.time > giver.time or sum(after) >= 1 + before:
            return False
        self._ranks[slow], self._ranks[fast] = lighter, heavier
        self._sort()
        return True

    def _reorder(self, number: int) -> bool:
        rank = self._ranks[number]
        microbatches, durations = list(rank.microbatches), list(rank.durations)
        source, target = self._two_places(len(microbatches))
        microbatches.insert(target, microbatches.pop(source))
        durations.insert(target, durations.pop(source))
        return source != target and self._keep(number, self._timed(microbatches, durations))

    def _repack(self, number: int) -> bool:
        """Move a sample to another microbatch or a new one, or swap two."""
        rank, kind = self._ranks[number], self._random()
        source, target = self._two_places(len(rank.microbatches))
        given, taken = rank.microbatches[source], rank.microbatches[target]
        moved = [given[self._below(len(given))]]
        if kind < 0.1 or source == target:
            target += self._below(2)
            microbatches, durations = list(rank.microbatches), list(rank.durations)
            microbatches.insert(target, [])
            durations.insert(target, self._work.empty)
            rank, taken = _Rank(microbatches, durations, rank.time), []
            source += source >= target
        back = [taken[self._below(len(taken))]] if taken and kind > 0.45 else []
        given, taken = _exchanged(given, moved, back), _exchanged(taken, back, moved)
        if not (self._work.fits(given) and self._work.fits(taken)):
            return False
        return self._keep(number, self._changed(rank, {source: given, target: taken}))

    def _keep(self, number: int, changed: _Rank) -> bool:
        """Equal times are kept too, which lets the search cross a plateau."""
        before = self._ranks[number].time
        if changed.time <= before:
            self._ranks[number] = changed
        if gained := changed.time < before * (1 - 1e-9):
            self._sort()
        return gained

    def _changed(self, rank: _Rank, changes: dict[int, list[int]]) -> _Rank:
        microbatches, durations = list(rank.microbatches), list(rank.durations)
        for place in sorted(changes, reverse=True):
            members = changes[place]
            microbatches[place : place + 1] = [members] if members else []
            durations[place : place + 1] = [self._work.durations(members)] if members else []
        return self._timed(microbatches, durations)

    def _timed(self, microbatches: Microbatches, durations: list[Durations]) -> _Rank:
        self._effort += len(durations) * len(self._work.empty)
        return _Rank(microbatches, durations, self._work.run_time(durations))

    def _sort(self) -> None:
        times = [rank.time for rank in self._ranks]
        self._order = sorted(range(len(times)), key=times.__getitem__, reverse=True)

    def _below(self, count: int) -> int:
        return int(self._random() * count)

    def _two_places(self, count: int) -> tuple[int, int]:
        """Mostly near each other. They differ if they can."""
        first, distance = self._below(count), 1 + int((count - 1) * self._random() ** 3)
        return first, (first + distance * (1 if self._random() < 0.5 else -1)) % count


def _exchanged(members: list[int], leaving: list[int], coming: list[int]) -> list[int]:
    return [index for index in members if index not in leaving] + coming

"""`partition=balanced`: the ranks, microbatches and order with the shortest simulated step."""

import heapq
import math
import random
from collections.abc import Sequence

from nemo_like.planning.lockstep import in_turns
from nemo_like.planning.search import Search
from nemo_like.planning.shaping import Hill, shape
from nemo_like.planning.workload import Microbatches, Plan, Workload

_EFFORT = 2500  # Simulated passes for each sample and stage boundary, at a budget of 1.
_LARGE_STEP = 1024  # Beyond this many samples, effort grows only with their square root.
_SHAPING_EFFORT = 30  # Of shaping a rank, for each of its samples, beside the simulation.
_DRAFTING_SHARE = 0.3
_LOCKSTEP_TRIES = 60


def first_draft(work: Workload, dp: int) -> Plan:
    """Equal work on every rank, without any search."""
    if work.lockstep:
        return in_turns(work, dp, 0, random.Random(0))
    shares = _spread(work, work.by_cost(range(len(work.costs))), [0.0] * dp)
    return [shape(work, share, Hill()) for share in shares]


def balanced(work: Workload, dp: int, budget: float, rivals: Sequence[Plan]) -> Plan:
    """Never slower in simulation than any of the `rivals`."""
    drafts, pp = [first_draft(work, dp), *rivals], work.pipeline.pp
    rng = random.Random(0)
    if work.lockstep:
        drafts.append(in_turns(work, dp, math.ceil(budget * _LOCKSTEP_TRIES), rng))
        return min(drafts, key=work.step_time)
    size = min(len(work.costs), math.sqrt(_LARGE_STEP * len(work.costs)))
    effort = budget * _EFFORT * size * max(pp - 1, 0.4)
    if pp > 1 and work.costs:
        passes = sum(map(len, drafts[0])) * len(work.empty)
        round_effort = passes + _SHAPING_EFFORT * len(work.costs)
        rounds = min(int(_DRAFTING_SHARE * effort / round_effort), 2 * len(work.costs))
        effort -= rounds * round_effort
        runs = sorted({1, pp, 2 * pp} if dp > 1 else {1})
        if rounds >= len(runs):
            drafts += [_pipelined_draft(work, dp, run, rounds // len(runs), rng) for run in runs]
    best = min(drafts, key=work.step_time)
    return (
        best if dp == pp == 1 and not work.packing.padded else Search(work, best, rng).run(effort)
    )


def _spread(work: Workload, samples: Sequence[int], loads: Sequence[float]) -> list[list[int]]:
    """Each sample in turn goes to the rank with the least load."""
    shares: list[list[int]] = [[] for _ in loads]
    heap = sorted((load, rank) for rank, load in enumerate(loads))
    for index in samples:
        load, rank = heap[0]
        shares[rank].append(index)
        heapq.heapreplace(heap, (load + work.costs[index], rank))
    return shares


def _pipelined_draft(work: Workload, dp: int, run: int, rounds: int, rng: random.Random) -> Plan:
    """Each rank starts with a `run` of the longest samples, and gets less if its bubble is large.

    A rank's bubble grows with its longest sample, so keeping the outliers together spares the rest.
    """
    samples, heads = work.by_cost(range(len(work.costs))), []
    most = 0.6 * sum(work.costs) / dp  # The slopes of a rank's hill need short samples.
    for _ in range(dp):
        head = samples[:run]
        while len(head) > 1 and work.total(head) > most:
            head.pop()
        heads.append(head)
        del samples[: len(head)]
    unit = work.ideal_time(1)
    bubbles = [0.6 * (work.pipeline.pp - 1) * work.total(head[:1]) for head in heads]
    hills, drafts = [Hill()] * dp, []
    tries = max(1, min(6, rounds // 2))
    for _ in range(rounds // tries):
        loads = [work.total(head) + bubble for head, bubble in zip(heads, bubbles, strict=True)]
        plan, slowest = [], 0.0
        for rank, rest in enumerate(_spread(work, samples, loads)):
            share = heads[rank] + rest
            time, microbatches, hills[rank] = _best_shape(work, share, hills[rank], tries, rng)
            bubbles[rank] = (bubbles[rank] + time / unit - work.total(share)) / 2
            plan.append(microbatches)
            slowest = max(slowest, time)
        drafts.append((slowest, plan))
    return min(drafts)[1]


def _best_shape(
    work: Workload, share: Sequence[int], hill: Hill, tries: int, rng: random.Random
) -> tuple[float, Microbatches, Hill]:
    best = shape(work, share, hill)
    shortest = work.rank_time(best)
    for _ in range(tries - 1):
        microbatches = shape(work, share, varied := hill.varied(rng))
        if (time := work.rank_time(microbatches)) < shortest:
            shortest, best, hill = time, microbatches, varied
    return shortest, best, hill

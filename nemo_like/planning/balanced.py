"""`partition=balanced`: looks for the ranks, microbatches and order with the shortest step.

There are far too many plans to try them all. So this builds a few good candidates, simulates each,
and lets a local search improve the fastest.

The planner's own work is bounded by effort, which counts simulated passes. A limit in seconds would
give each rank a different plan.
"""

import heapq
import math
import random
from collections.abc import Sequence

from nemo_like.planning.lockstep import best_lockstep_plan, initial_lockstep_plan
from nemo_like.planning.search import LocalSearch
from nemo_like.planning.shaping import SizeProfile, shape_microbatches
from nemo_like.planning.workload import Microbatches, Plan, Workload

_EFFORT_PER_SAMPLE = 2500  # For each boundary between pipeline stages, at a budget of 1.
_BOUNDARIES_WITHOUT_PIPELINE = 0.4  # At PP=1 the search still has ranks to balance.
_LARGE_STEP = 1024  # Beyond this many samples, effort grows only with their square root.
_SHAPING_EFFORT = 30  # Putting a sample into a microbatch takes as long as this many passes.
_CANDIDATE_SHARE = 0.3  # At most this much of the effort goes into building candidates.
_LOCKSTEP_TRIES = 60  # At a budget of 1.
_MAX_OUTLIER_SHARE = 0.6  # Of a rank's cost. It needs short samples too, to start and end with.
_BUBBLE_GUESS = 0.6  # For each stage boundary, as a fraction of the rank's costliest sample.
_MAX_PROFILE_TRIES = 6  # For each rank, before the samples are shared out again.


def initial_plan(work: Workload, dp: int) -> Plan:
    """Gives every rank about the same cost, without any search."""
    if work.lockstep:
        return initial_lockstep_plan(work, dp)
    samples = work.costliest_first(range(len(work.costs)))
    rank_samples = _assign_to_least_loaded(work, samples, [0.0] * dp)
    return [shape_microbatches(work, assigned, SizeProfile()) for assigned in rank_samples]


def balanced_plan(work: Workload, dp: int, budget: float, baselines: Sequence[Plan]) -> Plan:
    """In simulation, the result is never slower than any of the `baselines`."""
    rng = random.Random(0)
    candidates = [initial_plan(work, dp), *baselines]
    if work.lockstep:
        # The local search times each rank alone, so it cannot judge ranks that wait for each other.
        candidates.append(best_lockstep_plan(work, dp, math.ceil(budget * _LOCKSTEP_TRIES), rng))
        return min(candidates, key=work.step_time)

    pp = work.pipeline.pp
    effort = _total_effort(len(work.costs), pp, budget)
    if pp > 1 and work.costs:
        # One try shapes and simulates every rank once.
        passes = sum(map(len, candidates[0])) * work.passes_per_microbatch
        effort_per_try = passes + _SHAPING_EFFORT * len(work.costs)
        tries = min(int(_CANDIDATE_SHARE * effort / effort_per_try), 2 * len(work.costs))
        effort -= tries * effort_per_try
        candidates += _bubble_aware_plans(work, dp, tries, rng)

    best = min(candidates, key=work.step_time)
    if dp == 1 and pp == 1 and not work.packing.padded:
        return best  # There are no ranks to balance, and no bubble or padding to remove.
    return LocalSearch(work, best, rng).run(effort)


def _total_effort(sample_count: int, pp: int, budget: float) -> float:
    size = min(sample_count, math.sqrt(_LARGE_STEP * sample_count))
    boundaries = max(pp - 1, _BOUNDARIES_WITHOUT_PIPELINE)
    return budget * _EFFORT_PER_SAMPLE * size * boundaries


def _assign_to_least_loaded(
    work: Workload, samples: Sequence[int], initial_loads: Sequence[float]
) -> list[list[int]]:
    """Gives each sample in turn to the least loaded rank, and returns each rank's samples."""
    rank_samples: list[list[int]] = [[] for _ in initial_loads]
    heap = sorted((load, rank) for rank, load in enumerate(initial_loads))
    for index in samples:
        load, rank = heap[0]
        rank_samples[rank].append(index)
        heapq.heapreplace(heap, (load + work.costs[index], rank))
    return rank_samples


def _bubble_aware_plans(work: Workload, dp: int, tries: int, rng: random.Random) -> list[Plan]:
    """Candidates that differ in how many of the costliest samples, the outliers, share a rank.

    A rank's bubble grows with its costliest sample. Putting several outliers on the same rank
    therefore leaves the other ranks with smaller bubbles.
    """
    outlier_counts = [1]
    if dp > 1:
        outlier_counts += [work.pipeline.pp, 2 * work.pipeline.pp]
    tries_each = tries // len(outlier_counts)
    if not tries_each:
        return []
    return [_bubble_aware_plan(work, dp, count, tries_each, rng) for count in outlier_counts]


def _bubble_aware_plan(
    work: Workload, dp: int, outliers_per_rank: int, tries: int, rng: random.Random
) -> Plan:
    """Gives less work to the ranks with larger bubbles, so that all finish together.

    A bubble is known only once the rank has been simulated. So this starts from a guess, and each
    round shares out the samples, simulates every rank and corrects the guess.
    """
    outliers, others = _take_outliers(work, dp, outliers_per_rank)
    # Bubbles are kept in units of cost, so that they can be added to a rank's load.
    time_per_cost = work.ideal_time(1)
    bubble_per_cost = _BUBBLE_GUESS * (work.pipeline.pp - 1)
    bubbles = [bubble_per_cost * work.total_cost(samples[:1]) for samples in outliers]
    profiles = [SizeProfile()] * dp
    tries_per_round = max(1, min(_MAX_PROFILE_TRIES, tries // 2))

    timed_plans = []
    for _ in range(tries // tries_per_round):
        loads = [work.total_cost(outliers[rank]) + bubbles[rank] for rank in range(dp)]
        assigned = _assign_to_least_loaded(work, others, loads)
        plan = []
        step_time = 0.0
        for rank in range(dp):
            samples = outliers[rank] + assigned[rank]
            time, microbatches, profiles[rank] = _best_shape(
                work, samples, profiles[rank], tries_per_round, rng
            )
            # The simulated bubble is the rank's time less its work. Averaging it with the old guess
            # keeps the next round from overcorrecting.
            bubbles[rank] = (bubbles[rank] + time / time_per_cost - work.total_cost(samples)) / 2
            plan.append(microbatches)
            step_time = max(step_time, time)
        timed_plans.append((step_time, plan))
    _, fastest = min(timed_plans)
    return fastest


def _take_outliers(work: Workload, dp: int, per_rank: int) -> tuple[list[list[int]], list[int]]:
    """Rank 0 takes up to `per_rank` of the costliest samples, rank 1 the next ones, and so on.

    Returns each rank's outliers and the samples that are left, all with the costliest first.
    """
    remaining = work.costliest_first(range(len(work.costs)))
    max_cost = _MAX_OUTLIER_SHARE * sum(work.costs) / dp
    outliers = []
    for _ in range(dp):
        taken = remaining[:per_rank]
        while len(taken) > 1 and work.total_cost(taken) > max_cost:
            taken.pop()
        outliers.append(taken)
        del remaining[: len(taken)]
    return outliers, remaining


def _best_shape(
    work: Workload, samples: Sequence[int], start: SizeProfile, tries: int, rng: random.Random
) -> tuple[float, Microbatches, SizeProfile]:
    """Tries one rank's samples with `start` and with profiles near it, and returns the fastest."""
    best_profile = start
    best_microbatches = shape_microbatches(work, samples, start)
    best_time = work.rank_time(best_microbatches)
    for _ in range(tries - 1):
        profile = best_profile.perturbed(rng)
        microbatches = shape_microbatches(work, samples, profile)
        time = work.rank_time(microbatches)
        if time < best_time:
            best_time, best_microbatches, best_profile = time, microbatches, profile
    return best_time, best_microbatches, best_profile

"""Plans for DP ranks that wait for each other in every microbatch, as under expert parallelism.

Equal totals are no use there, because each turn (the microbatches that the ranks run at the same
time) lasts as long as its costliest microbatch. So the whole step is cut into microbatches first,
and those of similar cost are dealt out as one turn.
"""

import random

from nemo_like.planning.shaping import (
    SizeProfile,
    fewest_microbatches,
    largest_in_middle,
    pack_in_proportion,
    shape_microbatches,
)
from nemo_like.planning.workload import Microbatches, Plan, Workload

_MAX_TURN_COUNTS = 8  # Without a pipeline, at most this many numbers of turns are tried.


def initial_lockstep_plan(work: Workload, dp: int) -> Plan:
    return _plan_for_profile(work, dp, SizeProfile())


def best_lockstep_plan(work: Workload, dp: int, tries: int, rng: random.Random) -> Plan:
    """The fastest of the initial plan and up to `tries` other ways to cut the step."""
    if work.pipeline.pp > 1:
        return _try_profiles(work, dp, tries, rng)
    if work.packing.padded:
        return initial_lockstep_plan(work, dp)  # There is only one way to group similar lengths.
    return _try_turn_counts(work, dp, tries)


def _try_profiles(work: Workload, dp: int, tries: int, rng: random.Random) -> Plan:
    """Perturbs the size profile at random, and keeps each change that shortens the step."""
    best_profile = SizeProfile()
    best_plan = _plan_for_profile(work, dp, best_profile)
    best_time = work.step_time(best_plan)
    for _ in range(tries):
        profile = best_profile.perturbed(rng)
        plan = _plan_for_profile(work, dp, profile)
        time = work.step_time(plan)
        if time < best_time:
            best_time, best_plan, best_profile = time, plan, profile
    return best_plan


def _try_turn_counts(work: Workload, dp: int, tries: int) -> Plan:
    """Tries microbatches of equal cost. More turns add overhead, but are easier to make equal."""
    samples = range(len(work.costs))
    fewest = max(1, fewest_microbatches(work, samples, dp))
    candidates = [initial_lockstep_plan(work, dp)]
    for extra in range(min(tries, fewest + 2, _MAX_TURN_COUNTS)):
        equal_weights = [1.0] * ((fewest + extra) * dp)
        microbatches = pack_in_proportion(work, samples, equal_weights)
        candidates.append(_deal_in_turns(work, microbatches, dp))
    return min(candidates, key=work.step_time)


def _plan_for_profile(work: Workload, dp: int, profile: SizeProfile) -> Plan:
    microbatches = shape_microbatches(work, range(len(work.costs)), profile, ranks=dp)
    return _deal_in_turns(work, microbatches, dp)


def _deal_in_turns(work: Workload, microbatches: Microbatches, dp: int) -> Plan:
    """The `dp` costliest microbatches form one turn, the next `dp` another, and so on."""

    def turn_cost(turn: Microbatches) -> float:
        return work.total_cost(turn[0])

    descending = sorted(microbatches, key=work.total_cost, reverse=True)
    while len(descending) % dp:
        descending.append([])
    turns = [descending[first : first + dp] for first in range(0, len(descending), dp)]
    turns = largest_in_middle(turns, turn_cost)
    plan = []
    for rank in range(dp):
        plan.append([turn[rank] for turn in turns])
    return plan

"""Balancing ranks that wait for each other in every microbatch, as under expert parallelism.

Equal totals are no use there: the microbatches of each turn must cost the same.
"""

import random

from nemo_like.planning.shaping import Hill, as_hill, fill, shape
from nemo_like.planning.workload import Microbatches, Plan, Workload


def in_turns(work: Workload, dp: int, tries: int, rng: random.Random) -> Plan:
    """The best of `tries` ways to cut the whole step into microbatches."""
    samples, hill = range(len(work.costs)), Hill()
    best = _dealt(work, shape(work, samples, hill, dp), dp)
    shortest = work.step_time(best)
    fewest = max(1, -(-sum(work.slots) // (dp * work.packing.max_tokens)))
    for number in range(tries):
        varied = hill.varied(rng)
        if work.pipeline.pp > 1:
            packs = shape(work, samples, varied, dp)
        elif number < min(fewest + 2, 8) and not work.packing.padded:
            packs = fill(work, samples, [1.0] * (fewest + number) * dp)
        else:
            break
        if (time := work.step_time(plan := _dealt(work, packs, dp))) < shortest:
            shortest, best, hill = time, plan, varied
    return best


def _dealt(work: Workload, packs: Microbatches, dp: int) -> Plan:
    packs = sorted(packs, key=work.total, reverse=True) + [[] for _ in range(-len(packs) % dp)]
    turns = [packs[first : first + dp] for first in range(0, len(packs), dp)]
    turns = as_hill(turns, lambda turn: work.total(turn[0]))
    return [[turn[rank] for turn in turns] for rank in range(dp)]

"""The partitions with equal sample counts. Each gives the sample indices of each DP rank."""

import heapq
from collections.abc import Sequence


def round_robin(lengths: Sequence[int], dp: int) -> list[list[int]]:
    return [list(range(rank, len(lengths), dp)) for rank in range(dp)]


def longest_first(lengths: Sequence[int], dp: int) -> list[list[int]]:
    """Each sample, longest first, goes to the rank with the fewest tokens that still has room.

    Sample counts are equal, or differ by one where the batch does not divide.
    """
    if dp == 1 or len(lengths) <= dp:
        return round_robin(lengths, dp)
    quota, spare = divmod(len(lengths), dp)
    shares: list[list[int]] = [[] for _ in range(dp)]
    loads = [(0, rank) for rank in range(dp)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        while len(shares[loads[0][1]]) >= quota + (spare > 0):
            heapq.heappop(loads)
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + lengths[index], rank))
        shares[rank].append(index)
        spare -= len(shares[rank]) > quota
    return shares


BY_COUNT = {"longest_first": longest_first, "round_robin": round_robin}

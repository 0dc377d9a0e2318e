"""The two simple partitions, which give every DP rank the same number of samples.

Users can choose them by name, and `balanced` takes their plans as candidates, so it never does
worse in simulation. Each returns the sample indices of each rank.
"""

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
    quota, extras_left = divmod(len(lengths), dp)
    rank_samples: list[list[int]] = [[] for _ in range(dp)]
    heap = [(0, rank) for rank in range(dp)]  # Tokens so far, and the rank.
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        limit = quota + 1 if extras_left else quota
        tokens, rank = heap[0]
        while len(rank_samples[rank]) >= limit:
            heapq.heappop(heap)  # A full rank never has room again.
            tokens, rank = heap[0]
        heapq.heapreplace(heap, (tokens + lengths[index], rank))
        rank_samples[rank].append(index)
        if len(rank_samples[rank]) > quota:
            extras_left -= 1
    return rank_samples


BY_COUNT = {"longest_first": longest_first, "round_robin": round_robin}

"""The rewards of the benchmarks."""

import asyncio
import zlib

from nemo_like.rewards import last_word

__all__ = ["dense", "last_word", "waiting"]


def dense(completion_ids, **_):
    """Differs between any two completions, so that none has zero advantage and is skipped."""
    return [zlib.crc32(str(list(ids)).encode()) / 2**32 for ids in completion_ids]


async def waiting(completion_ids, wait_s, **_):
    """Like a judge on another machine: all groups wait at the same time, and use no core."""
    await asyncio.sleep(wait_s[0])
    return dense(completion_ids)

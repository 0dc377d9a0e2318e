"""The rewards that both trainers get."""

import zlib

from nemo_like.rewards import last_word

__all__ = ["dense", "last_word"]


def dense(completion_ids, **_):
    """Differs between any two completions, so that none has zero advantage and is skipped."""
    return [zlib.crc32(str(list(ids)).encode()) / 2**32 for ids in completion_ids]

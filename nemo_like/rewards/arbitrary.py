"""The reward of `task=verify`.

It has a file of its own so that a reward's worker process can import it without torch.
"""

import zlib
from collections.abc import Sequence
from typing import Any


def arbitrary_reward(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    """Real rewards often tie at first, and a zero gradient would prove nothing."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]

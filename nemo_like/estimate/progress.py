"""Progress lines for the parts of `task=plan` that may take a while.

Ranking the layouts of many GPUs can take long enough to look like a hang.
"""

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_PAUSE_S = 3


def with_progress(items: Sequence[Item], name: str) -> Iterator[Item]:
    """Quick work prints nothing."""
    shown_at = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - shown_at >= _PAUSE_S:
            print(f"Planned {done} of {len(items)} {name}.", flush=True)
            shown_at = time.monotonic()

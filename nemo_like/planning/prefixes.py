"""Finds samples that begin with the same tokens, so that their common prefix is computed once.

In SFT nobody says which samples those are. They arise from a shared system prompt, or from the
turns of one chat.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from nemo_like.planning.bundles import Bundle

_MIN_PREFIX = 16  # Fewer shared tokens do not pay for gathering the keys.


def common_prefixes(samples: Mapping[int, NDArray], multiple: int) -> dict[Bundle, int]:
    """Puts each sample in one bundle, and gives each bundle's prefix length: 0 for a lone sample.

    A prefix is a multiple of `multiple`, so it adds no padding, and leaves each sample a token.
    """
    prefixes: dict[Bundle, int] = {}
    bundle: Bundle = ()
    prefix = 0
    # Sorting makes neighbours of samples that begin alike, so only the last bundle can grow.
    for index in sorted(samples, key=lambda index: samples[index].tobytes()):
        shared = 0
        if bundle:
            shared = _shared_length(samples[bundle[-1]], samples[index]) // multiple * multiple
        if prefix:
            shared = min(shared, prefix)
        # A bundle saves its prefix once for each sample but the first. Joining may shorten it.
        saved_before = (len(bundle) - 1) * prefix
        saved_after = len(bundle) * shared
        if shared >= _MIN_PREFIX and saved_after > saved_before:
            del prefixes[bundle]
            bundle = (*bundle, index)
            prefix = shared
        else:
            bundle = (index,)
            prefix = 0
        prefixes[bundle] = prefix
    if not any(prefixes.values()):
        return {(index,): 0 for index in samples}  # Nothing is shared, so keep the given order.
    return prefixes


def _shared_length(first: NDArray, second: NDArray) -> int:
    limit = min(len(first), len(second)) - 1
    differs = np.append(first[:limit] != second[:limit], True)
    return int(differs.argmax())

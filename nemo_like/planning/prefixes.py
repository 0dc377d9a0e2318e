"""Finding samples that begin alike, as with one system prompt, or the turns of one chat."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from nemo_like.planning.bundles import Bundle

_SHORTEST = 16  # Fewer shared tokens do not pay for gathering the keys.


def common_prefixes(samples: Mapping[int, NDArray], multiple: int) -> dict[Bundle, int]:
    """Each sample in one bundle, and how many tokens that bundle shares: 0 for a bundle of one.

    A prefix is a multiple of `multiple`, so it adds no padding, and leaves each sample a token.
    """
    found: dict[Bundle, int] = {}
    bundle: Bundle = ()
    prefix = 0
    for index in sorted(samples, key=lambda index: samples[index].tobytes()):
        shared = _shared(samples[bundle[-1]], samples[index]) if bundle else 0
        shared = min(shared, prefix or shared) // multiple * multiple
        if shared >= _SHORTEST and len(bundle) * shared > (len(bundle) - 1) * prefix:
            del found[bundle]
            bundle, prefix = (*bundle, index), shared
        else:
            bundle, prefix = (index,), 0
        found[bundle] = prefix
    return found if any(found.values()) else {(index,): 0 for index in samples}


def _shared(one: NDArray, other: NDArray) -> int:
    most = min(len(one), len(other)) - 1
    return int(np.append(one[:most] != other[:most], True).argmax())

"""Several sources as one data set, and validation rows split off the training rows.

Both are views: a new index over the sources' tokens, which is cheap to build. So a change of the
weights or of the validation fraction tokenises nothing again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_like.data.cache import cached
from nemo_like.data.store.dataset import Dataset, TokenisedSource, write_view
from nemo_like.errors import UserError

_MAX_GROWTH = 100  # An epoch's rows, over those of all its sources.


@dataclass(frozen=True)
class HoldOut:
    """One side of the split that data.validation_fraction asks for."""

    fraction: float
    seed: int
    take_validation: bool


def combine(
    cache_dir: Path,
    sources: Sequence[TokenisedSource],
    weights: Sequence[float] = (),
    hold_out: HoldOut | None = None,
    seed: int = 0,
) -> Dataset:
    """The sources' rows one after the other or, given weights, interleaved in those shares."""
    if len(sources) == 1 and hold_out is None:
        return Dataset(sources[0].folder)

    def build(folder: Path) -> None:
        indexes = []
        for number, source in enumerate(sources):
            index = source.read_index()
            index["source"] = number
            indexes.append(index)
        if hold_out:
            indexes = _take_side(indexes, hold_out)
        entries = _interleave(indexes, weights, seed) if weights else np.concatenate(indexes)
        write_view(folder, sources, entries)

    names = [source.folder.name for source in sources]
    return Dataset(cached(cache_dir, [names, weights, repr(hold_out), seed], build))


def _take_side(indexes: list[NDArray[Any]], hold_out: HoldOut) -> list[NDArray[Any]]:
    """Rows are drawn by origin, so that no copy or other turn of a validation row is trained on."""
    drawn = np.concatenate([_draw(np.unique(index["origin"]), hold_out) for index in indexes])
    sides = []
    for index in indexes:
        is_validation = np.isin(index["origin"], drawn)
        if is_validation.all():
            raise UserError(
                "data.validation_fraction leaves a source no row to train on: each needs at least "
                "two different rows. Add rows, or give data.validation instead."
            )
        sides.append(index[is_validation == hold_out.take_validation])
    return sides


def _draw(origins: NDArray[Any], hold_out: HoldOut) -> NDArray[Any]:
    """The origins to hold out: the smallest, after each is multiplied by a random odd number.

    Unlike in a shuffle, a row's rank then does not depend on which other rows there are.
    """
    count = max(1, min(round(hold_out.fraction * len(origins)), len(origins) - 1))
    rng = np.random.default_rng(hold_out.seed)
    multiplier = rng.integers(2**64, dtype=np.uint64) | np.uint64(1)
    return origins[np.argsort(origins.astype(np.uint64) * multiplier)[:count]]


def _interleave(indexes: list[NDArray[Any]], weights: Sequence[float], seed: int) -> NDArray[Any]:
    """The shortest epoch that has these shares and leaves out no row."""
    sizes = np.array([len(index) for index in indexes])
    shares = np.divide(weights, sum(weights))
    total = (sizes / shares).max()
    if total > _MAX_GROWTH * sizes.sum():
        raise UserError(
            f"data.train: with these weights an epoch takes {total:,.0f} rows to show each of the "
            f"{sizes.sum():,} once. Raise the smallest weight, or give its source fewer rows."
        )
    rng = np.random.default_rng(seed)
    entries = []
    places = []  # Each source's rows are spread evenly between 0 and 1, and then sorted together.
    for index, count in zip(indexes, np.round(total * shares).astype(int), strict=True):
        passes, rest = divmod(count, len(index))
        entries += [index] * passes
        entries.append(index[np.sort(rng.permutation(len(index))[:rest])])
        places.append((np.arange(count) + 0.5) / count)
    return np.concatenate(entries)[np.argsort(np.concatenate(places), kind="stable")]

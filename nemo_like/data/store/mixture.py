"""Several sources as one data set, and validation rows split off the training rows."""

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
class Split:
    fraction: float
    seed: int
    held_out: bool  # Which side to take.


def combine(
    cache_dir: Path,
    stores: Sequence[TokenisedSource],
    weights: Sequence[float] = (),
    split: Split | None = None,
    seed: int = 0,
) -> Dataset:
    """The stores' rows one after the other or, given weights, interleaved in those shares."""
    if len(stores) == 1 and split is None:
        return Dataset(stores[0].folder)

    def build(folder: Path) -> None:
        parts = [store.read_index() for store in stores]
        for number, part in enumerate(parts):
            part["source"] = number
        if split:
            parts = _side(parts, split)
        entries = _interleave(parts, weights, seed) if weights else np.concatenate(parts)
        write_view(folder, stores, entries)

    names = [store.folder.name for store in stores]
    return Dataset(cached(cache_dir, [names, weights, repr(split), seed], build))


def _side(parts: list[NDArray[Any]], split: Split) -> list[NDArray[Any]]:
    """Drawn by origin, so that no copy or other turn of a validation row is trained on."""
    drawn = np.concatenate([_draw(np.unique(part["origin"]), split) for part in parts])
    held_out = [np.isin(part["origin"], drawn) for part in parts]
    if any(mask.all() for mask in held_out):
        raise UserError(
            "data.validation_fraction leaves a source no row to train on: each needs at least two "
            "different rows. Add rows, or give data.validation instead."
        )
    return [part[mask == split.held_out] for part, mask in zip(parts, held_out, strict=True)]


def _draw(origins: NDArray[Any], split: Split) -> NDArray[Any]:
    """Origins are hashes. Each has its own place in the order, so dropping a row moves no other."""
    count = max(1, min(round(split.fraction * len(origins)), len(origins) - 1))
    scrambler = np.random.default_rng(split.seed).integers(2**64, dtype=np.uint64) | np.uint64(1)
    return origins[np.argsort(origins.astype(np.uint64) * scrambler)[:count]]


def _interleave(parts: list[NDArray[Any]], weights: Sequence[float], seed: int) -> NDArray[Any]:
    """The shortest epoch that has these shares and leaves out no row."""
    sizes, shares = np.array([len(part) for part in parts]), np.divide(weights, sum(weights))
    total = (sizes / shares).max()
    if total > _MAX_GROWTH * sizes.sum():
        raise UserError(
            f"data.train: with these weights an epoch takes {total:,.0f} rows to show each of the "
            f"{sizes.sum():,} once. Raise the smallest weight, or give its source fewer rows."
        )
    rng, drawn, times = np.random.default_rng(seed), [], []
    for part, count in zip(parts, np.round(total * shares).astype(int), strict=True):
        passes, rest = divmod(count, len(part))
        extra = np.sort(rng.permutation(len(part))[:rest])
        drawn += [*[part] * passes, part[extra]]
        times.append((np.arange(count) + 0.5) / count)
    return np.concatenate(drawn)[np.argsort(np.concatenate(times), kind="stable")]

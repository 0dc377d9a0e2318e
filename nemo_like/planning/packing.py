"""How samples fill a microbatch: end to end, or as rows of equal length."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def numbered(microbatches: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """From microbatches of sample lengths: all the lengths, and each microbatch's indices."""
    starts = accumulate(map(len, microbatches), initial=0)
    lengths = [length for microbatch in microbatches for length in microbatch]
    return lengths, [list(range(*span)) for span in pairwise(starts)]


@dataclass(frozen=True)
class Packing:
    max_tokens: int
    multiple: int = 1
    padded: bool = False
    rows: int | None = None  # Padded only. None takes as many as fit.

    def slots(self, lengths: Sequence[int]) -> list[int]:
        """The room that each sample of one microbatch takes, padding included."""
        slots = [round_up(length, self.multiple) for length in lengths]
        return [max(slots)] * len(slots) if self.padded and slots else slots

    def split(self, share: Sequence[int], lengths: Sequence[int]) -> list[list[int]]:
        """Cut one rank's samples into microbatches, first fit by decreasing length."""
        microbatches: list[list[int]] = []
        room: list[int] = []  # In rows if padded, else in tokens.
        for index in sorted(share, key=lambda index: -lengths[index]):
            slot = round_up(lengths[index], self.multiple)
            if slot > self.max_tokens:
                raise ValueError(f"a sample of {slot} tokens exceeds {self.max_tokens}")
            need = 1 if self.padded else slot
            place = next((place for place, left in enumerate(room) if left >= need), len(room))
            if place == len(room):
                microbatches.append([])
                rows = min(self.max_tokens // slot, self.rows or self.max_tokens)
                room.append(rows if self.padded else self.max_tokens)
            microbatches[place].append(index)
            room[place] -= need
        return microbatches

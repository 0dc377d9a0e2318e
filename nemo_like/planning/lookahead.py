"""Moving outliers between the steps of a window."""

from collections.abc import Sequence

_OUTLIER_SHARE = 10  # One sample in this many.


def regroup(steps: Sequence[Sequence[int]]) -> list[list[int]]:
    """From each step's lengths to each step's samples, numbered through the window.

    The longest tenth is sorted into steps of like length, so that one step pays for the longest
    samples instead of all. Other samples move only to keep each step at its size.
    """
    lengths = [length for step in steps for length in step]
    homes = [number for number, step in enumerate(steps) for _ in step]
    descending = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    groups: list[list[int]] = [[] for _ in steps]
    taken = 0
    # A step's own longest sample sets its turn, so the long step has no fixed place in a window.
    for number in sorted(range(len(steps)), key=lambda number: -max(steps[number], default=0)):
        quota = -(-len(steps[number]) // _OUTLIER_SHARE)
        groups[number] = descending[taken : taken + quota]
        taken += quota
    displaced: list[int] = []
    for index in sorted(descending[taken:]):
        home = homes[index]
        (groups[home] if len(groups[home]) < len(steps[home]) else displaced).append(index)
    for group, step in zip(groups, steps, strict=True):
        group += [displaced.pop() for _ in range(len(step) - len(group))]
    return [sorted(group) for group in groups]

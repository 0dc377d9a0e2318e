"""Regroups the samples of a few consecutive steps (a window) so that the longest share a step.

However well a step is balanced, it lasts at least as long as its longest sample. With the outliers
together, one step of the window pays for them instead of all.
"""

import math
from collections.abc import Sequence

_SAMPLES_PER_OUTLIER = 10  # The longest tenth of the samples count as outliers.


def regroup(steps: Sequence[Sequence[int]]) -> list[list[int]]:
    """Takes each step's lengths, and returns each step's samples as indices into the whole window.

    The outliers are sorted into steps of similar length. Other samples stay in their step, unless
    they must move to keep every step at its size.
    """
    lengths: list[int] = []
    original_step: list[int] = []
    for number, step in enumerate(steps):
        lengths += step
        original_step += [number] * len(step)
    longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)

    # The step that had the longest sample gets the longest outliers. The slow step therefore has no
    # fixed position in the window.
    longest_in_step = [max(step, default=0) for step in steps]
    new_steps: list[list[int]] = [[] for _ in steps]
    outliers = 0
    for number in sorted(range(len(steps)), key=longest_in_step.__getitem__, reverse=True):
        quota = math.ceil(len(steps[number]) / _SAMPLES_PER_OUTLIER)
        new_steps[number] = longest_first[outliers : outliers + quota]
        outliers += quota

    displaced = []
    for index in sorted(longest_first[outliers:]):
        number = original_step[index]
        if len(new_steps[number]) < len(steps[number]):
            new_steps[number].append(index)
        else:
            displaced.append(index)

    for new_step, step in zip(new_steps, steps, strict=True):
        while len(new_step) < len(step):
            new_step.append(displaced.pop())
        new_step.sort()
    return new_steps

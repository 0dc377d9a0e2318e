"""A simulation of megatron's 1F1B schedules, plain and interleaved, without communication."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

BACKWARD = 2  # In forward passes.

# One microbatch's time in each forward pass, stage by stage, and then in each backward pass.
Durations = list[float]


class Pass(NamedTuple):
    device: int
    stage: int  # Virtual stage i is on device i mod pp.
    microbatch: int
    backward: bool
    start: float
    end: float


def interleave_group(count: int, pp: int) -> int:
    """Interleaving runs microbatches in groups, and no group may be shorter than the pipeline."""
    return next((group for group in range(pp, count) if not 0 < count % group < pp), count)


@dataclass(frozen=True)
class Pipeline:
    stage_layers: tuple[int, ...] = (1,)
    vpp: int = 1

    @cached_property
    def pp(self) -> int:
        return len(self.stage_layers) // self.vpp

    @cached_property
    def min_microbatches(self) -> int:
        return self.pp if self.vpp > 1 else 1

    @cached_property
    def _shares(self) -> list[float]:
        shares = [layers / sum(self.stage_layers) for layers in self.stage_layers]
        return shares + [BACKWARD * share for share in shares]

    def durations(self, layers: float, head: float) -> Durations:
        """From a microbatch's forward cost in all the layers, and in the LM head."""
        result = [layers * share for share in self._shares]
        result[len(self.stage_layers) - 1] += head
        result[-1] += BACKWARD * head
        return result

    def time(self, microbatches: Sequence[Durations]) -> float:
        if self.pp == 1:
            return sum(map(sum, microbatches))
        return self._ends(microbatches)[-1]

    def timeline(self, microbatches: Sequence[Durations]) -> list[Pass]:
        """Each device's passes are in running order."""
        passes, ends = [], self._ends(microbatches)[1:]
        graph = _graph(len(microbatches), self.pp, self.vpp)
        for (_, _, microbatch, column), end in zip(graph, ends, strict=True):
            backward, stage = divmod(column, len(self.stage_layers))
            start = end - microbatches[microbatch][column]
            passes.append(Pass(stage % self.pp, stage, microbatch, bool(backward), start, end))
        return passes

    def most_alive(self, tokens: Sequence[int]) -> list[int]:
        """Each device's peak of tokens x layers whose activations await their backward pass."""
        changes = [*self.stage_layers, *(-layers for layers in self.stage_layers)]
        peaks = []
        for device in range(self.pp):
            order = _device_order(len(tokens), self.pp, self.vpp, device)
            peaks.append(
                max(accumulate(tokens[index] * changes[column] for index, column in order))
            )
        return peaks

    def _ends(self, microbatches: Sequence[Durations]) -> list[float]:
        ends = [0.0]
        # The search spends its time here. A call of max() would double it.
        for previous, source, microbatch, column in _graph(len(microbatches), self.pp, self.vpp):
            free, ready = ends[previous], ends[source]
            ends.append((free if free > ready else ready) + microbatches[microbatch][column])
        return ends


def _device_order(count: int, pp: int, vpp: int, device: int) -> list[tuple[int, int]]:
    """A device's passes, as (microbatch, column of its Durations)."""
    group = interleave_group(count, pp) if vpp > 1 else count
    table = [
        (microbatch, chunk)
        for first in range(0, count, group)
        for chunk in range(vpp)
        for microbatch in range(first, min(first + group, count))
    ]
    forward = [(microbatch, chunk * pp + device) for microbatch, chunk in table]
    backward = [(microbatch, (2 * vpp - 1 - chunk) * pp + device) for microbatch, chunk in table]
    later = pp - 1 - device
    warmup = 2 * later + (vpp - 1) * group if vpp > 1 else later
    steady = [item for pair in zip(forward[warmup:], backward, strict=False) for item in pair]
    return forward[:warmup] + steady + backward[len(steady) // 2 :]


def forget_schedules() -> None:
    """Free the graphs of the pipelines simulated so far, which are large for deep ones."""
    _graph.cache_clear()


@lru_cache(maxsize=256)
def _graph(count: int, pp: int, vpp: int) -> list[tuple[int, int, int, int]]:
    """Every pass, after the two it waits for: its device's previous one, and its input's source.

    An entry holds those two numbers, the microbatch and the column. Passes count from 1.
    """
    stages = pp * vpp
    route = [*range(stages), *reversed(range(stages, 2 * stages))]
    source_column = dict(zip(route[1:], route, strict=False))
    waiting = [_device_order(count, pp, vpp, device)[::-1] for device in range(pp)]
    numbers: dict[tuple[int, int], int] = {}
    latest, graph = [0] * pp, []
    while any(waiting):
        for device, queue in enumerate(waiting):
            if not queue:
                continue
            microbatch, column = queue[-1]
            source = numbers.get((microbatch, source_column[column])) if column else 0
            if source is not None:
                graph.append((latest[device], source, microbatch, column))
                latest[device] = numbers[queue.pop()] = len(graph)
    return graph

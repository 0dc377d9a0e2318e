"""Microbatch size and recomputation, from the GPU's memory and the most that the data can ask."""

import copy
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_like.config import Config, GrpoConfig
from nemo_like.models.families import Architecture
from nemo_like.planning.packing import numbered, round_up
from nemo_like.planning.workload import Step
from nemo_like.tasks.plan_memory import estimate_memory
from nemo_like.tasks.planner_setup import least_max_tokens, make_planner

# On one CP rank. This many tokens hide the launches of a small model; more only take memory.
_AMPLE_TOKENS = 16384
_USABLE = 0.8  # The rest is for CUDA, NCCL, fragmentation and the error of the estimate.


@dataclass(frozen=True)
class Demand:
    """In tokens, with completions at their longest."""

    longest: int  # The longest sample in all the data.
    longest_trained: int
    step_tokens: int  # Of a step that is made of the longest rows.

    @classmethod
    def of(cls, config: Config, train_lengths: NDArray, longest_row: int) -> "Demand":
        rows = min(config.trainer.batch_size, len(train_lengths))
        heaviest = np.partition(train_lengths, -rows)[-rows:].astype(np.int64) + config.new_tokens
        copies = config.algorithm.group_size if isinstance(config.algorithm, GrpoConfig) else 1
        return cls(
            longest_row + config.new_tokens, int(heaviest.max()), copies * int(heaviest.sum())
        )

    def of_rank(self, config: Config) -> int:
        """A DP rank's share of that step, with room for padding."""
        share = max(self.longest_trained, -(-self.step_tokens // (config.parallel.dp or 1)))
        return round_up(share, config.parallel.pad_multiple)


def largest_microbatches(config: Config, demand: Demand) -> list[list[int]]:
    """The sample lengths of the fullest microbatches that a pipeline can come to hold at once."""
    parallel, max_tokens = config.parallel, config.packing.max_tokens
    assert max_tokens
    interleaves = parallel.vpp > 1
    most_held = parallel.pp * (2 if interleaves else 1)
    tokens = min(demand.of_rank(config), most_held * max_tokens)
    microbatches = []
    for start in range(0, tokens, max_tokens):
        size = min(max_tokens, tokens - start)
        microbatches.append(_filled(config, size, demand.longest_trained))
    missing = parallel.pp - len(microbatches) if interleaves else 0  # It needs one for each rank.
    return microbatches + [[]] * missing


def _filled(config: Config, tokens: int, longest: int) -> list[int]:
    """The lengths of a microbatch of up to this many tokens, in samples as long as they come."""
    packing, multiple = config.packing, config.parallel.pad_multiple
    rows, spare = divmod(tokens, round_up(longest, multiple))
    lengths = [longest] * min(rows, packing.rows or rows)
    if spare >= multiple and (packing.name == "packed" or not lengths):
        lengths.append(spare // multiple * multiple)
    return lengths


def choose_sizes(
    config: Config, model: Architecture, demand: Demand, memory_gb: float | None
) -> None:
    """Fills in packing.max_tokens and trainer.recompute. `memory_gb` is None on a CPU.

    Recomputation costs a third more time, so every smaller microbatch is tried before it.
    """
    least = least_max_tokens(config, demand.longest)
    sizes = [config.packing.max_tokens or least]
    if memory_gb and not (config.packing.max_tokens or config.packing.rows):
        size = min(
            _AMPLE_TOKENS * config.parallel.cp, 2 ** (demand.of_rank(config) - 1).bit_length()
        )
        while size > least:
            sizes.insert(-1, size)
            size //= 2
    chosen = config.trainer.recompute
    for recompute in [False, True] if chosen is None else [chosen]:
        for size in sizes:
            config.packing.max_tokens, config.trainer.recompute = size, recompute
            if memory_gb is None or _peak_gb(config, model, demand) <= _USABLE * memory_gb:
                return


def _peak_gb(config: Config, model: Architecture, demand: Demand) -> float:
    config = copy.deepcopy(config)
    planner = make_planner(config, model, demand.longest)
    lengths, microbatches = numbered(largest_microbatches(config, demand))
    lengths *= -(-demand.step_tokens // sum(lengths))  # The whole step sizes the KV cache.
    stages = estimate_memory(config, model, planner, [Step(lengths, lengths)], [[microbatches]])
    return max(stage.total for stage in stages)


def memory_advice(config: Config, demand: Demand) -> str:
    """The settings that would lower this job's peak, the cheapest first."""
    assert config.packing.max_tokens
    cures, rows = [], config.packing.rows or 1
    least = rows * round_up(demand.longest, config.parallel.pad_multiple)
    if (tokens := min(config.packing.max_tokens, demand.of_rank(config))) > least:
        cures.append(f"packing.max_tokens={max(least, tokens // 2)}")
    if rows > 1:
        cures.append(f"packing.rows={rows // 2}")
    if not config.trainer.recompute:
        cures.append("trainer.recompute=true")
    if isinstance(config.algorithm, GrpoConfig):
        cures.append(f"algorithm.kv_cache_gb={config.algorithm.kv_cache_gb / 2:g}")
    if not (config.optim.offload or config.lora.rank):
        cures.append("optim.offload=true")
    cures.append("more GPUs with a larger parallel.tp, parallel.pp or parallel.cp")
    changes_result = "a lower data.max_length" + ("" if config.lora.rank else " or lora.rank=16")
    return (
        f"These save memory and leave the result as it is: {'; '.join(cures)}. "
        f"Otherwise try {changes_result}. task=plan estimates the memory."
    )

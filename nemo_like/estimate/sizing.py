"""Microbatch size and recomputation, from the GPU's memory and the most that the data can ask."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.config import Config
from nemo_like.estimate.memory import Update, estimate_memory
from nemo_like.estimate.planner_setup import (
    keeps_groups_together,
    least_max_tokens,
    make_planner,
    usual_max_tokens,
)
from nemo_like.interfaces import VALIDATION_ROWS
from nemo_like.models.families import Architecture
from nemo_like.planning.decoding import RolloutSize
from nemo_like.planning.packing import index_microbatches, round_up
from nemo_like.planning.workload import BatchLengths

# On one CP rank. This many tokens hide the launches of a small model; more only take memory.
_AMPLE_TOKENS = 16384
_USABLE = 0.8  # The rest is for CUDA, NCCL, fragmentation and the error of the estimate.


@dataclass(frozen=True)
class Demand:
    """In tokens, with completions at their longest."""

    longest: int  # The longest sample in all the data.
    longest_trained: int
    heaviest_rows: tuple[int, ...]  # Of an update that is made of the longest rows.
    rollouts: tuple[RolloutSize, ...]

    @classmethod
    def of(
        cls,
        config: Config,
        train_lengths: NDArray,
        longest_row: int,
        validation_lengths: NDArray | Sequence[int] = (),
    ) -> "Demand":
        rows = min(config.trainer.batch_size, len(train_lengths))
        heaviest = sorted(np.partition(train_lengths, -rows)[-rows:].tolist(), reverse=True)
        rollouts = []
        if isinstance(grpo := config.algorithm, GrpoConfig):
            rollouts.append(RolloutSize(rows, heaviest[0], grpo.group_size))
            if count := min(len(validation_lengths), VALIDATION_ROWS):
                prompt = int(np.max(validation_lengths))
                rollouts += [
                    RolloutSize(count, prompt, group) for group in (1, grpo.pass_at) if group
                ]
            del heaviest[-(-rows // grpo.minibatches) :]
        new_tokens = config.new_tokens
        return cls(
            longest_row + new_tokens, heaviest[0] + new_tokens, tuple(heaviest), tuple(rollouts)
        )

    def of_rank(self, config: Config) -> int:
        """A DP rank's share of that update, with room for padding."""
        dp, rows = config.parallel.dp or 1, np.array(self.heaviest_rows)
        if isinstance(grpo := config.algorithm, GrpoConfig):
            rows = rows * _prompt_copies(config, grpo, rows) + grpo.group_size * config.new_tokens
        share = max(self.longest_trained, -(-int(rows.sum()) // dp))
        return round_up(share, config.parallel.pad_multiple)


def _prompt_copies(config: Config, grpo: GrpoConfig, prompts: NDArray) -> NDArray | int:
    """A group is split until its parts fit a microbatch, and until every DP rank has one."""
    if not keeps_groups_together(config):
        return grpo.group_size
    room = (config.packing.max_tokens or _AMPLE_TOKENS * config.parallel.cp) - prompts
    parts = -(-grpo.group_size // np.maximum(1, room // grpo.max_new_tokens))
    return parts.clip(-(-(config.parallel.dp or 1) // len(prompts)), grpo.group_size)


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
    sizes = [config.packing.max_tokens or usual_max_tokens(config, model, demand.longest)]
    if memory_gb and not (config.packing.max_tokens or config.packing.rows):
        least = least_max_tokens(config, demand.longest)
        size = min(
            _AMPLE_TOKENS * config.parallel.cp, 2 ** (demand.of_rank(config) - 1).bit_length()
        )
        while size > least:
            sizes.append(size)
            size //= 2
        sizes = sorted({*sizes, least}, reverse=True)
    chosen = config.trainer.recompute
    for recompute in [False, True] if chosen is None else [chosen]:
        for size in sizes:
            config.packing.max_tokens, config.trainer.recompute = size, recompute
            if memory_gb is None or _peak_gb(config, model, demand) <= _USABLE * memory_gb:
                return


def _peak_gb(config: Config, model: Architecture, demand: Demand) -> float:
    config = copy.deepcopy(config)
    planner = make_planner(config, model, demand.longest)
    lengths, microbatches = index_microbatches(largest_microbatches(config, demand))
    update = Update(BatchLengths(lengths, lengths), [microbatches], lengths)
    stages = estimate_memory(config, model, planner, [update], demand.rollouts)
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
    changes_result = f"a data.max_length below the longest sample's {demand.longest:,} tokens"
    if config.new_tokens:
        changes_result += ", a lower algorithm.max_new_tokens"
    if not config.lora.rank:
        changes_result += " or lora.rank=16"
    return (
        f"These save memory and leave the result as it is: {'; '.join(cures)}. "
        f"Otherwise try {changes_result}."
    ) + ("" if config.task == "plan" else " task=plan estimates the memory.")

"""The most that a job's data can ask of a rank.

Sizes are chosen for this case, and a GPU tries it before step 1. A job that starts will then not
run out of memory hours later, when its longest rows happen to meet in one step.
"""

import math
from dataclasses import dataclass
from typing import Self

from nemo_like.config import Config
from nemo_like.config.algorithm import Needs, SamplingNeeds
from nemo_like.estimate.facts import DataFacts
from nemo_like.estimate.planner_setup import keeps_groups_together
from nemo_like.interfaces import VALIDATION_ROWS
from nemo_like.planning.decoding import RolloutSize
from nemo_like.planning.packing import round_up

# On one CP rank. This many tokens hide the launches of a small model; more only take memory.
AMPLE_TOKENS = 16384


@dataclass(frozen=True)
class WorstCase:
    """In tokens, with completions at their longest."""

    longest: int  # The longest sample, in training or in validation.
    longest_trained: int
    update_rows: tuple[int, ...]  # The rows' lengths in an update that is made of the longest.
    rollouts: tuple[RolloutSize, ...]  # The largest in training and in validation.
    largest_pair: int = 0  # As in `DataFacts`. With 0, a pair is taken to share nothing.

    @classmethod
    def of(cls, needs: Needs, data: DataFacts) -> Self:
        longest_row = data.longest_rows[0]
        rows_per_update = math.ceil(len(data.longest_rows) / needs.minibatches)
        return cls(
            longest=needs.longest_sample(max(longest_row, data.longest_validation_row)),
            longest_trained=needs.longest_sample(longest_row),
            update_rows=data.longest_rows[:rows_per_update],
            rollouts=_largest_rollouts(needs.sampling, data),
            largest_pair=data.largest_pair,
        )

    def tokens_per_rank(self, config: Config) -> int:
        """A DP rank's share of that update, with room for padding."""
        needs = config.algorithm.needs
        tokens = sum(self.update_rows) * needs.samples_per_row
        if needs.sampling:
            tokens = self._tokens_with_completions(config, needs.sampling)
        multiple = config.parallel.pad_multiple
        share = round_up(math.ceil(tokens / (config.parallel.dp or 1)), multiple)
        return max(share, needs.together * round_up(self.longest_trained, multiple))

    def _tokens_with_completions(self, config: Config, sampling: SamplingNeeds) -> int:
        """A group holds its prompt once for each part that it is split into.

        It is split until its parts fit a microbatch, and until every DP rank has one.
        """
        group_size = sampling.group_size
        if sampling.max_new_tokens is None:  # The worst prompts are short, and save nothing.
            return len(self.update_rows) * group_size * self.longest_trained
        max_tokens = config.packing.max_tokens or AMPLE_TOKENS * config.parallel.cp
        fewest_parts = math.ceil((config.parallel.dp or 1) / len(self.update_rows))
        if not keeps_groups_together(config):
            fewest_parts = group_size
        tokens = 0
        for prompt in self.update_rows:
            completions_per_part = max(1, (max_tokens - prompt) // sampling.max_new_tokens)
            parts = max(fewest_parts, math.ceil(group_size / completions_per_part))
            tokens += prompt * min(parts, group_size) + group_size * sampling.max_new_tokens
        return tokens


def _largest_rollouts(sampling: SamplingNeeds | None, data: DataFacts) -> tuple[RolloutSize, ...]:
    if sampling is None:
        return ()
    rollouts = [RolloutSize(len(data.longest_rows), data.longest_rows[0], sampling.group_size)]
    if prompts := min(data.validation_rows, VALIDATION_ROWS):
        for group_size in sampling.validation_group_sizes:
            rollouts.append(RolloutSize(prompts, data.longest_validation_row, group_size))
    return tuple(rollouts)


def largest_microbatches(config: Config, worst_case: WorstCase) -> list[list[int]]:
    """The sample lengths of the fullest microbatches that a pipeline can come to hold at once."""
    parallel = config.parallel
    max_tokens = config.packing.max_tokens
    assert max_tokens
    interleaves = parallel.vpp > 1
    most_held = 2 * parallel.pp if interleaves else parallel.pp
    tokens = min(worst_case.tokens_per_rank(config), most_held * max_tokens)
    microbatches = []
    for start in range(0, tokens, max_tokens):
        size = min(max_tokens, tokens - start)
        microbatches.append(_fill_microbatch(config, size, worst_case.longest_trained))
    # An interleaved pipeline needs a microbatch for each of its ranks.
    while interleaves and len(microbatches) < parallel.pp:
        microbatches.append([])
    return microbatches


def _fill_microbatch(config: Config, tokens: int, longest: int) -> list[int]:
    """The lengths of a microbatch of up to this many tokens, in samples as long as they come."""
    packing = config.packing
    multiple = config.parallel.pad_multiple
    rows, spare = divmod(tokens, round_up(longest, multiple))
    lengths = [longest] * min(rows, packing.rows or rows)
    if spare >= multiple and (packing.name == "packed" or not lengths):
        lengths.append(spare // multiple * multiple)
    return lengths

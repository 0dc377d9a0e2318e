"""Sampling completions that no reward scores, as on-policy distillation does."""

from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from nemo_like.collectives import own_rank
from nemo_like.data.corpus import Corpus
from nemo_like.data.store.dataset import Dataset
from nemo_like.errors import UserError
from nemo_like.interfaces import Request, Sampler, Sampling
from nemo_like.metrics import Metrics, Stopwatch
from nemo_like.rollout.groups import VALIDATION_ATTEMPT, Group, completion_metrics
from nemo_like.rollout.records import GROUPS_SHOWN, Record, gather_records
from nemo_like.rollout.sampling_config import SamplingConfig
from nemo_like.sample import SampleSet, Trajectory


def sampling_of(
    config: SamplingConfig, corpus: Corpus, tokenizer: PreTrainedTokenizerBase | None
) -> Sampling:
    if config.stop and tokenizer is None:
        raise UserError("algorithm.stop needs a tokenizer, and model.name has none.")
    return Sampling(
        max_new_tokens=config.sampling_needs.longest_completion,
        temperature=config.temperature,
        stop_ids=frozenset(corpus.stop_ids),
        stop_strings=tuple(config.stop),
        top_p=config.top_p,
        top_k=config.top_k,
        max_length=config.sample_limit,
    )


class UnscoredRollouts:
    """Each method gives a set of completions for each row. Only rank 0 gets their records."""

    def __init__(
        self,
        config: SamplingConfig,
        corpus: Corpus,
        tokenizer: PreTrainedTokenizerBase | None,
        seed: int,
    ) -> None:
        self._sampling = sampling_of(config, corpus, tokenizer)
        self._group_size = config.group_size
        self._train = corpus.train
        self._decode = tokenizer.decode if tokenizer else str
        self._seed = seed

    def for_training(
        self, sampler: Sampler, rows: Sequence[int], step: int
    ) -> tuple[list[SampleSet], Metrics, list[Record]]:
        stopwatch = Stopwatch()
        with stopwatch.timing("time/generate_s"):
            groups = self._draw(sampler, self._train, rows, self._group_size, (step - 1, 0))
        metrics = completion_metrics(groups) | stopwatch.seconds
        return _as_sets(groups), metrics, gather_records(groups[:GROUPS_SHOWN])

    def for_validation(
        self, sampler: Sampler, data: Dataset, rows: Sequence[int]
    ) -> tuple[list[SampleSet], list[Record]]:
        """One completion each. Every validation uses the same random streams, to be comparable."""
        groups = self._draw(sampler, data, rows, 1, (0, VALIDATION_ATTEMPT))
        return _as_sets(groups), gather_records(groups)

    def _draw(
        self,
        sampler: Sampler,
        data: Dataset,
        rows: Sequence[int],
        count: int,
        moment: tuple[int, int],
    ) -> list[Group]:
        requests = [Request(data.token_ids(row), (self._seed, *moment, row)) for row in rows]
        groups = []
        for row, drawn in zip(rows, sampler.sample(requests, count, self._sampling), strict=True):
            records = [self._record(data, row, one) for one in drawn if one.owner == own_rank()]
            groups.append(Group(row, drawn, np.full(count, np.nan), records=records))
        return groups

    def _record(self, data: Dataset, row: int, trajectory: Trajectory) -> Record:
        return {
            "row": row,
            "prompt": data.prompt(row).content,
            "completion": self._decode(trajectory.completion_ids),
            "truncated": trajectory.truncated,
        }


def _as_sets(groups: Sequence[Group]) -> list[SampleSet]:
    return [SampleSet(group.trajectories, group.prompt_length) for group in groups]

"""What every algorithm's settings have in common, and how an algorithm declares what it needs.

The rest of the program sizes, plans and checks a job from `Needs` alone, so it never has to ask
which algorithm is running.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from nemo_like.config.dotted import with_settings
from nemo_like.errors import UserError
from nemo_like.metrics import Metric
from nemo_like.sample import RowKind

REFERENCE = "reference"  # The frozen model that has the weights which the run started from.


@dataclass(frozen=True)
class SamplingNeeds:
    """The most that an algorithm asks of the sampler."""

    group_size: int  # Completions for each training row.
    max_new_tokens: int | None  # With None, a completion may fill its sample up to `max_length`.
    kv_cache_bytes: int | None  # None leaves it to the sampler.
    validation_group_sizes: Sequence[int] = (1,)
    sorts_vocabulary: bool = False  # As top-p without top-k does.
    replay_routing: bool | None = False  # None replays it where the model and the sampler can.
    calls: int | None = None  # The most calls of `sample` in one `collect`, if there is a limit.
    # The keys that set these limits, if there are any, for messages that advise lowering them.
    max_new_tokens_key: str = "max_new_tokens"
    kv_cache_gb_key: str | None = None
    max_length: int | None = None  # What `AlgorithmConfig.with_max_length` was given.

    def room_after(self, prompt_length: int) -> int:
        """The most tokens in a completion of a prompt of this length."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        assert self.max_length  # A resolved config has one.
        return self.max_length - prompt_length

    @property
    def longest_completion(self) -> int:
        return self.room_after(1)


@dataclass(frozen=True)
class TeacherNeeds:
    """A frozen model with the policy's tokens, from which a loss reads the policy's divergence."""

    name: str  # The value of the key algorithm.teacher, which messages name.
    revision: str | None = None  # That of algorithm.teacher_revision.
    reverse: bool = False  # KL(policy || teacher), and not KL(teacher || policy).


@dataclass(frozen=True)
class Needs:
    """All that the rest of the job knows about an algorithm."""

    rows: RowKind
    # The first one that has a direction is the main validation metric.
    metrics: Sequence[Metric]
    sampling: SamplingNeeds | None = None
    frozen_models: Sequence[str] = ()
    together: int = 1  # The most samples in a `SampleSet` that must reach the loss together.
    minibatches: int = 1  # The number of batches into which a step's rows are divided.
    entropy: bool = False  # Whether its objective needs the entropy.
    lr: float = 2e-5  # The default of optim.lr.
    lora_lr: float = 2e-4  # Adapters need larger steps.
    teacher: TeacherNeeds | None = None
    # Whether the starting model scores the pairs before training, for `RunContext.reference`.
    reference_logprobs: bool = False
    # These two are only for the times of task=plan.
    epochs: int = 1  # The updates that are made from each minibatch.
    scored_minibatches: int = 0  # Those whose old logprobs take a pass of their own.

    def __post_init__(self) -> None:
        if self.rows not in (("prompts",) if self.sampling else ("samples", "pairs")):
            raise ValueError(
                'Declare rows="samples" or "pairs" alone, or rows="prompts" with `sampling`.'
            )
        if self.rows == "pairs" and self.together < 2:
            raise ValueError('Declare together=2 with rows="pairs".')
        if self.reference_logprobs and self.rows != "pairs":
            raise ValueError('`reference_logprobs` is for rows="pairs". Use `frozen_models`.')
        if not set(self.frozen_models) <= {REFERENCE}:
            raise ValueError(f'The only frozen model is "{REFERENCE}": use ["{REFERENCE}"].')

    @property
    def new_tokens(self) -> int:
        """The room that every row must leave for its completion."""
        if self.sampling is None:
            return 0
        return self.sampling.max_new_tokens or 1

    def longest_sample(self, row_length: int) -> int:
        """The most tokens in a sample that is made of a row of this length."""
        if self.sampling is None:
            return row_length
        return row_length + self.sampling.room_after(row_length)

    @property
    def samples_per_row(self) -> int:
        if self.sampling:
            return self.sampling.group_size
        return 2 if self.rows == "pairs" else 1

    @property
    def directions(self) -> dict[str, str]:
        """Whether "lower" or "higher" is better, for the metrics that models are compared by."""
        return {metric.name: metric.better for metric in self.metrics if metric.better}

    @property
    def main_metric(self) -> str | None:
        return next(iter(self.directions), None)


@dataclass(frozen=True)
class AlgorithmConfig:
    """An algorithm's own config adds the `algorithm.*` keys as fields, and declares `needs`."""

    name: str = ""  # Its name in the table of algorithms, or path/file.py:Class.

    @property
    def needs(self) -> Needs:
        raise NotImplementedError(f"{type(self).__name__} must declare `needs`.")

    def check(self, batch_size: int) -> None:
        """Raise a UserError for settings that contradict each other."""

    def with_defaults(self, chosen: Collection[str]) -> Self:
        """The settings with those defaults that depend on other keys. The user has set `chosen`."""
        return self

    def with_max_length(self, max_length: int) -> Self:
        """The settings for a job whose samples may have this many tokens, prompts included."""
        return self

    def tool_schemas(self) -> list[dict[str, Any]] | None:
        """What every prompt lists, if completions are episodes. This may run users' code."""
        return None

    @property
    def user_functions(self) -> list[str]:
        """The functions that the settings name. A resume reports changes in their code."""
        return []

    @property
    def scoring_settings(self) -> dict[str, Any]:
        """The settings that change what a validation of the same model gives."""
        return {}

    def for_resume(
        self, saved: Mapping[str, Any], chosen: Collection[str], batch_size: int
    ) -> Self:
        """The settings for resuming a run that has `saved` these, by their names in this class.

        `chosen` are those that the user has set, then or now.
        """
        return self

    def for_evaluation(self, saved: Mapping[str, Any], chosen: Collection[str]) -> Self:
        """The settings for scoring a run: the `saved` ones, but for those that the user has set.

        `saved` is empty if another algorithm trained the run.
        """
        return with_settings(self, {key: saved[key] for key in saved if key not in chosen})

    def for_stale_rollouts(self, chosen: Collection[str]) -> Self:
        """The settings for learning from rollouts that older weights have sampled.

        A loss that ignored their age would be biased, so an algorithm has to opt in.
        """
        raise UserError(
            f"rollout.max_staleness: algorithm={self.name} does not say how it corrects for stale "
            "rollouts. Set it to 0, or define `for_stale_rollouts` in the algorithm's config."
        )

    def for_verify(self, shrinks: bool) -> Self:
        """The settings with which task=verify gets a gradient out of any model, and quickly."""
        return self


def algorithm_keys(keys: Collection[str]) -> set[str]:
    """Those of the dotted keys that are an algorithm's, by their names in its config."""
    return {key.removeprefix("algorithm.") for key in keys if key.startswith("algorithm.")}

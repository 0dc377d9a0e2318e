"""The settings of sampling and scoring, which all algorithms that learn from rewards share.

An algorithm's config derives from it, so the same keys mean the same thing in every such algorithm.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from nemo_like.config.algorithm import Needs
from nemo_like.config.fields import setting
from nemo_like.errors import UserError
from nemo_like.metrics import Metric
from nemo_like.rollout.sampling_config import TRUNCATED, SamplingConfig

_SCORING_KEYS = (
    *("rewards", "reward_weights", "format_regex", "pass_reward"),
    *("max_new_tokens", "stop", "temperature", "top_p", "top_k"),
)
_EPISODE_KEYS = ("tools", "environment", "max_turns", "max_tool_tokens", "response_template")


@dataclass(frozen=True)
class RolloutConfig(SamplingConfig):
    """How completions are played out and scored. See docs/agents.md and docs/rewards.md."""

    replay_routing: bool | None = setting(
        None,
        "Whether a mixture of experts is trained on the experts that the sampler chose "
        "(docs/grpo.md#mixtures-of-experts).",
        automatic="true where the sampler can report them",
    )
    resample_rounds: int = setting(
        0,
        "How many times a group whose rewards are all equal may be replaced by a group for a "
        "random other row.",
        low=0,
    )

    tools: list[str] = setting(
        [],
        "The functions that the model may call, each as `path/file.py:function` or "
        "`module:function` (docs/agents.md).",
    )
    environment: str | None = setting(
        None,
        "A class, named in the same way, of which each episode has an instance. Its public methods "
        "are tools.",
    )
    max_turns: int | None = setting(
        None,
        "The most assistant turns in an episode. The last turn's calls are not made.",
        automatic="as many as fit",
        low=1,
    )
    max_tool_tokens: int | None = setting(
        None,
        "A tool's reply is cut after this many tokens.",
        automatic="half of the tokens that the completion may have",
        low=1,
    )
    response_template: str | None = setting(
        None,
        "A JSON file that tells transformers how to read the model's tool calls.",
        automatic="the tokenizer's own, or else calls are JSON",
    )
    tool_timeout_s: float = setting(
        60.0,
        "The most seconds that one call of a tool, or a `reset`, may take. Importing the code or "
        "making an environment may take ten times this, and at least 120 s.",
        low=1e-3,
    )

    rewards: list[str] = setting(
        ["exact_match"],
        "The functions that score a completion: built-in names, `path/file.py:function` or "
        "`module:function`. With `algorithm.environment` the default is none.",
    )
    reward_weights: list[float] | None = setting(
        None,
        "The weight of each reward in a completion's total, in the order of `algorithm.rewards`.",
        automatic="1 for each",
    )
    format_regex: str | None = setting(
        None, "The regular expression that a whole reply must match to earn the `format` reward."
    )
    reward_timeout_s: float = setting(
        60.0,
        "The most seconds that one call of a reward may take. Importing a reward may take ten "
        "times this, and at least 120 s.",
        low=1e-3,
    )

    pass_at: int = setting(
        0,
        "Validation also samples this many completions for each row, to measure pass@k. 0 turns "
        "that off.",
        low=0,
    )
    pass_reward: float = setting(
        1.0,
        "In validation, a completion counts as correct if the first reward gives it at least this "
        "score.",
    )

    @property
    def needs(self) -> Needs:
        sampling = replace(
            self.sampling_needs,
            validation_group_sizes=(1, self.pass_at) if self.pass_at else (1,),
            replay_routing=self.replay_routing,
            calls=1 + self.resample_rounds,
        )
        # Gradients that come from rewards are noisy, and need small steps.
        return Needs("prompts", self._metrics(), sampling, lr=1e-6, lora_lr=1e-5)

    def _metrics(self) -> list[Metric]:
        metrics = [
            Metric("reward/mean", headline="reward {:.3f}"),
            TRUNCATED,
            Metric("val/reward", better="higher", headline="val/reward {:.3f}"),
            Metric("val/accuracy", better="higher"),
        ]
        if self.pass_at:
            metrics.append(Metric("val/pass@1", better="higher"))
            metrics.append(Metric(f"val/pass@{self.pass_at}", better="higher"))
        for name, weight in zip(self.reward_names, self.weights, strict=False):
            if weight >= 0:
                metrics.append(Metric(f"val/rewards/{name}", better="higher"))
        if self.environment:
            metrics.append(Metric(f"val/rewards/{self.environment_reward_name}", better="higher"))
        return metrics

    @property
    def reward_names(self) -> list[str]:
        """As metrics name them. A name that is taken gets its place in the list."""
        names: list[str] = []
        for number, spec in enumerate(self.rewards, 1):
            name = spec.rpartition(":")[2]
            while name in names:
                name += f"_{number}"
            names.append(name)
        return names

    @property
    def environment_reward_name(self) -> str:
        """What the environment's own `get_reward` is logged as."""
        return replace(self, rewards=[*self.rewards, str(self.environment)]).reward_names[-1]

    @property
    def tool_specs(self) -> list[str]:
        """The tools and the environment. With any, completions are episodes."""
        return [*self.tools, self.environment] if self.environment else self.tools

    def tool_tokens(self, prompt_length: int) -> int:
        return self.max_tool_tokens or math.ceil(self.room_after(prompt_length) / 2)

    @property
    def weights(self) -> list[float]:
        return self.reward_weights or [1.0] * len(self.rewards)

    @property
    def user_functions(self) -> list[str]:
        return [*self.rewards, *self.tool_specs]

    @property
    def scoring_settings(self) -> dict[str, Any]:
        keys = _SCORING_KEYS + (_EPISODE_KEYS if self.tool_specs else ())
        if self.sample_limit:
            keys += ("sample_limit",)
        return {key: getattr(self, key) for key in keys}

    def with_defaults(self, chosen: Collection[str]) -> Self:
        """An environment usually scores its own episodes, and its rows have no answer."""
        return replace(self, rewards=[]) if self.environment and "rewards" not in chosen else self

    def tool_schemas(self) -> list[dict[str, Any]] | None:
        if not self.tool_specs:
            return None
        from nemo_like.rollout.episodes.toolbox import read_schemas  # It imports this module.

        return read_schemas(self)

    def for_resume(
        self, saved: Mapping[str, Any], chosen: Collection[str], batch_size: int
    ) -> Self:
        """These can change what is learnt, so a run keeps the defaults that it began with."""
        kept = {
            "kv_cache_gb": saved.get("kv_cache_gb", self.kv_cache_gb),
            "replay_routing": saved.get("replay_routing", False),
        }
        return replace(self, **{key: kept[key] for key in kept if key not in chosen})

    def for_evaluation(self, saved: Mapping[str, Any], chosen: Collection[str]) -> Self:
        if "rewards" in chosen and self.rewards != saved.get("rewards"):
            chosen = {*chosen, "reward_weights", "format_regex"}  # These go with the rewards.
        return super().for_evaluation(saved, chosen)

    def for_verify(self, shrinks: bool) -> Self:
        return replace(
            super().for_verify(shrinks),
            rewards=["nemo_like.rewards.arbitrary:arbitrary_reward"],
            reward_weights=None,
            format_regex=None,
            resample_rounds=0,
            tools=[],
            environment=None,
            replay_routing=False,  # transformers, which is the reference, cannot.
        )

    def check(self, batch_size: int) -> None:
        super().check(batch_size)
        for key, specs in (("tools", self.tools), ("environment", [self.environment])):
            for spec in specs:
                if spec is not None and not all(spec.rpartition(":")):
                    raise UserError(
                        f"algorithm.{key}: {spec} names no code. Use path/file.py:name or "
                        "module:name."
                    )
        if not (self.rewards or self.environment):
            raise UserError("algorithm.rewards is empty. Name a reward, such as [exact_match].")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise UserError(
                f"algorithm.reward_weights needs {len(self.rewards)} values, one for each reward."
            )
        if not all(map(math.isfinite, self.weights)):
            raise UserError(f"algorithm.reward_weights={self.weights}: use finite numbers.")
        if ("format" in self.rewards) != (self.format_regex is not None):
            raise UserError(
                "algorithm.format_regex and `format` in algorithm.rewards go together. Set both."
            )
        try:
            re.compile(self.format_regex or "")
        except re.error as error:
            raise UserError(f"algorithm.format_regex is no regular expression: {error}.") from None

"""The settings of sampling, which mean the same in every algorithm that samples."""

from dataclasses import dataclass, replace
from typing import Self

from nemo_like.config.algorithm import AlgorithmConfig, SamplingNeeds
from nemo_like.config.fields import not_a_setting, setting
from nemo_like.errors import UserError
from nemo_like.metrics import Metric

_SHRUNK_NEW_TOKENS = 8

TRUNCATED = Metric(
    "rollout/truncated",
    headline="cut off {:.0%}",
    warn_at=0.9,
    warning="{:.0%} of the completions were cut off before they ended. Raise "
    "algorithm.max_new_tokens, or data.max_length if that is the limit. If the model never ends a "
    "reply, check its template, or set algorithm.stop.",
)


@dataclass(frozen=True)
class SamplingConfig(AlgorithmConfig):
    """How completions are sampled. See docs/grpo.md#sampling."""

    group_size: int = setting(
        8, "The number of completions that are sampled for each prompt.", low=2
    )
    max_new_tokens: int | None = setting(
        256,
        "The most tokens in a completion, with all its turns and tool replies. With `null`, each "
        "may have all that its own prompt leaves of `data.max_length`.",
        low=1,
    )
    temperature: float = setting(
        1.0, "The temperature of sampling, and of the logprobs that are trained.", low=1e-4
    )
    top_p: float = setting(
        1.0,
        "Sampling keeps only the likeliest tokens that together hold this share of the "
        "probability. It applies after `algorithm.top_k`.",
        low=1e-6,
        high=1,
    )
    top_k: int = setting(
        0,
        "Sampling keeps only this many of the likeliest tokens, or all with 0. Logprobs stay "
        "those of the whole vocabulary.",
        low=0,
    )
    stop: list[str] = setting([], "Strings that end a completion, and stay in it.")
    kv_cache_gb: float | None = setting(
        None,
        "Each rank's budget for keys, values and states in decoding, in GiB.",
        automatic="most of the GPU's free memory, or 4 on a CPU",
        low=0,
    )
    # Of a prompt and its completion together. Resolving sets it, if `max_new_tokens` is None.
    sample_limit: int | None = not_a_setting(None)

    @property
    def sampling_needs(self) -> SamplingNeeds:
        return SamplingNeeds(
            group_size=self.group_size,
            max_new_tokens=self.max_new_tokens,
            kv_cache_bytes=None if self.kv_cache_gb is None else int(self.kv_cache_gb * 2**30),
            sorts_vocabulary=self.top_p < 1 and not self.top_k,
            calls=1,
            max_new_tokens_key="algorithm.max_new_tokens",
            kv_cache_gb_key="algorithm.kv_cache_gb",
            max_length=self.sample_limit,
        )

    def room_after(self, prompt_length: int) -> int:
        """The most tokens in a completion of a prompt of this length."""
        return self.sampling_needs.room_after(prompt_length)

    def with_max_length(self, max_length: int) -> Self:
        return replace(self, sample_limit=None if self.max_new_tokens else max_length)

    def for_verify(self, shrinks: bool) -> Self:
        """A shrunk model has no tokenizer, which stop strings would need."""
        if not shrinks:
            return self
        new_tokens = _SHRUNK_NEW_TOKENS if self.max_new_tokens else None
        return replace(self, max_new_tokens=new_tokens, stop=[])

    def check(self, batch_size: int) -> None:
        if "" in self.stop:
            raise UserError("algorithm.stop holds an empty string. Remove it.")

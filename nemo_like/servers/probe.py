"""Checking that an update has reached a server, by the logprobs that it gives one fixed text.

A server can answer an update with success and still compute with old weights, or with a part of
them. The run would then go on and learn nothing.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_like.data.store.dataset import Dataset
from nemo_like.sample import Sample

Logprobs = NDArray[np.float32]

_LENGTH = 64
_FP32_TOLERANCE = 1e-3
_BF16_TOLERANCE = 0.5  # Rounding alone gives 0.1, and more where it flips a router's choice.
_FP32_ROUNDING = 1e-5


def probe_sample(data: Dataset, longest_sample: int) -> Sample:
    """The first prompts, end to end. On random tokens, rounding would matter much more."""
    length = min(_LENGTH, longest_sample)
    prompts = [data.token_ids(row)[:length] for row in range(min(len(data), length))]
    tokens = np.resize(np.concatenate(prompts), length).astype(np.int32)
    return Sample(tokens, tokens)


def default_tolerance(is_fp32: bool) -> float:
    return _FP32_TOLERANCE if is_fp32 else _BF16_TOLERANCE


def mean_gap(first: Logprobs, second: Logprobs) -> float:
    return float(np.abs(first - second).mean())


@dataclass
class ProbeHistory:
    """What one server and the trainer gave the probe when the server's logprobs last changed."""

    tolerance: float
    _last_change: tuple[Logprobs, Logprobs] | None = None

    def objection(self, of_server: Logprobs, of_trainer: Logprobs) -> str | None:
        """Why the server's weights cannot be the trainer's, or None if they can."""
        gap = mean_gap(of_server, of_trainer)
        if not gap <= self.tolerance:
            return (
                f"its logprobs differ from the trainer's by {gap:.2g} on average, which is over "
                f"rollout.logprob_tolerance={self.tolerance:g}"
            )
        # In bf16 the tolerance is far above what an update changes. But a server repeats itself
        # to the last bit only if its weights are the same, or as good as the same.
        if self._last_change and np.array_equal(of_server, self._last_change[0]):
            moved = mean_gap(of_trainer, self._last_change[1])
            if moved > max(2 * mean_gap(*self._last_change), _FP32_ROUNDING):
                return f"the trainer's logprobs have moved by {moved:.2g}, and its own not at all"
        else:
            self._last_change = of_server, of_trainer
        return None

"""Making transformers' passes show what a different choice of experts would cost.

Rounding may send a token to another expert. A small batch might have such a token in the job, and
none in the passes that the limits are calibrated on. So those switch wherever rounding could.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# As a share of the spread of a router's scores. It is wider than most rounding, because the cost of
# one switch is mostly luck, and a small batch must have several.
_NEAR_TIE = 0.06


class _OtherChoice(TorchFunctionMode):
    """Routers differ in their scores, biases and groups, but they choose with `topk`."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk):
            return result
        values, chosen = result
        scores = args[0]
        if chosen.shape[:-1] != scores.shape[:-1] or chosen.shape == scores.shape:
            return result
        return torch.return_types.topk(self._choose(scores, values, chosen))

    def _choose(self, scores: Tensor, values: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class ChooseRunnersUp(_OtherChoice):
    """For a pass in fp32: where the last choice is nearly tied, the runner-up replaces it.

    Those are the very switches that the job may have made. One of them can cost more than all of
    `MisrouteNearTies`' together.
    """

    def _choose(self, scores: Tensor, values: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        logits = _as_logits(scores)
        top_k = chosen.size(-1)
        runner_up = logits.scatter(-1, chosen, -torch.inf).argmax(-1, keepdim=True)
        chosen = _switched(logits, chosen, runner_up, _is_nearly_tied(logits, top_k))
        return scores.gather(-1, chosen), chosen


class MisrouteNearTies(_OtherChoice):
    """For a pass in bf16: where the last choice is nearly tied, the worst candidate replaces it.

    The runner-up would not do here, as that may only undo a switch that rounding has just made.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pending: Tensor | None = None  # The tokens that the next choice misroutes too.

    def _choose(self, scores: Tensor, values: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        logits = _as_logits(scores)
        top_k = chosen.size(-1)
        switches = is_close = _is_nearly_tied(logits, top_k)
        if self._pending is not None and self._pending.shape == is_close.shape:
            switches = is_close | self._pending
        # If the worst is the runner-up, as among two groups, we may only be undoing a real switch.
        self._pending = is_close if scores.size(-1) == top_k + 1 else None
        return values, _switched(logits, chosen, logits.argmin(-1, keepdim=True), switches)


def _is_nearly_tied(logits: Tensor, top_k: int) -> Tensor:
    last, following = logits.topk(top_k + 1).values[..., -2:].unbind(-1)
    # A router that chooses among groups first gives the other groups' experts one of these.
    is_candidate = logits.isfinite() & (logits != 0)
    return last - following < _NEAR_TIE * logits[is_candidate].std()


def _switched(logits: Tensor, chosen: Tensor, other: Tensor, switches: Tensor) -> Tensor:
    """For the tokens that `switches` marks, `other` replaces the weakest of the `chosen`."""
    weakest = logits.gather(-1, chosen).argmin(-1, keepdim=True)
    return torch.where(switches[..., None], chosen.scatter(-1, weakest, other), chosen)


def _as_logits(scores: Tensor) -> Tensor:
    """Undo a softmax, after which all small probabilities would look nearly tied."""
    scores = scores.detach().float()
    sums_to_one = (scores.sum(-1) - 1).abs().lt(0.02).all()
    if sums_to_one and scores.ge(0).all():
        return scores.log()
    return scores

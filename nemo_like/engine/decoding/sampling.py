"""Choosing tokens from logits.

Each token comes from one random number that the caller has drawn, and not from torch's generator,
so that a completion is the same in every layout and batch.
"""

import torch
from torch import Tensor

from nemo_like.interfaces import Sampling

ROWS_SAMPLED_AT_ONCE = 256


def sample_tokens(
    logits: Tensor, draws: Tensor, sampling: Sampling
) -> tuple[Tensor, Tensor, Tensor]:
    """A token for each row, by inverting its distribution at a draw in [0, 1).

    A row's token depends on its own draw alone, not on the batch, the device or the layout. Its
    logprob and the row's entropy are from before top-k and top-p, as the trainer computes them.
    """
    scaled = logits if sampling.temperature in (0, 1) else logits / sampling.temperature
    logprobs = scaled.log_softmax(-1)
    probabilities = logprobs.exp()
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        cumulative = _truncated(probabilities, sampling).cumsum(-1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
        tokens.clamp_(max=logits.size(1) - 1)
    entropy = -probabilities.mul_(logprobs).nansum(-1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0], entropy


def _truncated(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Top-k, then top-p of what is left. Tokens keep vocabulary order, which ties cannot upset."""
    if not sampling.top_k and sampling.top_p == 1:
        return probabilities
    vocab = probabilities.size(1)
    top = probabilities.topk(min(sampling.top_k or vocab, vocab)).values
    cumulative = top.cumsum(-1, dtype=torch.float64)
    last = (cumulative < sampling.top_p * cumulative[:, -1:]).sum(-1, keepdim=True)
    return probabilities * (probabilities >= top.gather(1, last))

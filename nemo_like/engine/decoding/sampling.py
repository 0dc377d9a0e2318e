"""Choosing tokens from logits.

Each token comes from one random number that the caller has drawn, and not from torch's generator,
so that a completion is the same in every layout and batch.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_like.interfaces import Sampling

ROWS_SAMPLED_AT_ONCE = 256
_BLOCK = 128


def sampling_bytes(rows: int, vocab: int, sorts_vocabulary: bool) -> int:
    """The peak: five fp32 tables of logits and, for top-p alone, their order and fp64 sums."""
    return (48 if sorts_vocabulary else 20) * min(rows, ROWS_SAMPLED_AT_ONCE) * vocab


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
        tokens = _token_at(_truncated(probabilities, sampling), draws[:, None])
    entropy = -probabilities.mul_(logprobs).nansum(-1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0], entropy


def _token_at(probabilities: Tensor, draws: Tensor) -> Tensor:
    """It finds a block of the vocabulary first, because one long cumulative sum is slow."""
    vocab = probabilities.size(1)
    if vocab % _BLOCK:
        probabilities = pad(probabilities, (0, -vocab % _BLOCK))
    blocks = probabilities.unflatten(1, (-1, _BLOCK))
    block, draws_within = _interval_at(blocks.sum(-1), draws)
    within, _ = _interval_at(blocks.take_along_dim(block[:, :, None], 1)[:, 0], draws_within)
    return (block * _BLOCK + within).clamp_(max=vocab - 1)


def _interval_at(widths: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Lay each row's widths end to end over [0, 1). Which holds the draw, and how far along it?"""
    ends = widths.cumsum(-1, dtype=torch.float64)
    points = draws * ends[:, -1:]
    index = torch.searchsorted(ends, points, right=True).clamp_(max=widths.size(1) - 1)
    return index, (1 - (ends.gather(1, index) - points) / widths.gather(1, index)).clamp_(min=0)


def _truncated(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Top-k, then top-p of what is left. Tokens keep vocabulary order, which ties cannot upset."""
    if not sampling.top_k and sampling.top_p == 1:
        return probabilities
    vocab = probabilities.size(1)
    top = probabilities.topk(min(sampling.top_k or vocab, vocab)).values
    cumulative = top.cumsum(-1, dtype=torch.float64)
    last = (cumulative < sampling.top_p * cumulative[:, -1:]).sum(-1, keepdim=True)
    return probabilities * (probabilities >= top.gather(1, last))

"""What a forward pass moves through a GPU's memory, beside the FLOPs of `planning/cost.py`.

Norms, activations and sums have next to no FLOPs, and take as long as their tensors take to read
and write. With few tokens, so do the matmuls.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nemo_like.config.parallel import ParallelConfig
from nemo_like.estimate.activations import Activations
from nemo_like.models.architecture import Architecture

# A forward pass's small kernels move this many times the bytes that it keeps for backward.
_TRAFFIC_OVER_SAVED = 2.3
_USUAL_LENGTH = 1024  # Only a mixer's padding depends on it.


def token_bytes(model: Architecture, parallel: ParallelConfig, itemsize: int, index: int) -> float:
    """What one layer's small kernels move on a rank, for each token of that CP rank."""
    activations = Activations(model, parallel, itemsize, True, [_USUAL_LENGTH], _USUAL_LENGTH)
    return _TRAFFIC_OVER_SAVED * activations.saved_bytes(index)


def weights_read(
    model: Architecture, parallel: ParallelConfig, tokens: ArrayLike, index: int
) -> NDArray:
    """How many of one layer's weights a rank reads, in a pass of this many tokens a replica.

    An expert is read only if some token chooses it, and all are taken to be equally likely.
    """
    weights = sum(map(math.prod, model.layer_sizes(index).shapes.values()))
    experts = unchosen_share = 0.0
    if model.experts > model.experts_per_token:
        unchosen_share = 1 - model.experts_per_token / model.experts
        experts = (weights - model.weights_per_token(index)) / unchosen_share
    routed_tokens = np.asarray(tokens) * parallel.ep / parallel.tp
    chosen_share = 1 - unchosen_share**routed_tokens
    return (weights - experts) / parallel.tp + chosen_share * experts / parallel.ep

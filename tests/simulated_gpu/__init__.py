"""A simulated CUDA device, so that the product's CUDA branches run on a machine without a GPU.

Its tensors are CPU tensors that say they are on CUDA, and its NCCL is gloo. It refuses what CUDA
refuses, and counts launches, host synchronisations and bytes. It knows nothing of time, of real
kernels' rounding, or of races between streams.
"""

import multiprocessing

from nemo_like.runtime import launch
from tests.simulated_gpu import api, nccl, operators, paged_attention


def install():
    """Ranks that are forked from this process then find GPUs."""
    api.install()
    operators.install()
    paged_attention.install()
    nccl.install()
    # A spawned rank would start without the simulator.
    launch._process_context = lambda: multiprocessing.get_context("fork")

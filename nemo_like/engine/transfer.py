"""Moving between the host and the device without making the one wait for the other.

A GPU is only kept busy while the host runs ahead of it, and a careless copy ends that.
"""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, because any other copy may wait for all queued kernels."""
    if device.type != "cuda":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def wait_for_compute(device: torch.device) -> None:
    """Until the queued kernels are done. Collectives that overlap with them go on."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()

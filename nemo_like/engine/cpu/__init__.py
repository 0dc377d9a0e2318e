"""Every adaptation to the CPU, as one list.

The engine is designed for GPUs. It also runs on CPUs, with the same schedules, buffers and
checkpoints, so that a job can be checked on a laptop. This is all that differs there.

`adapt_to_cpu` applies these to a whole process:

1. `megatron_tensors.py`: megatron creates its tensors on "the current CUDA device". They are
   redirected to the CPU.
2. `matmul.py`: torch's bf16 matmuls are several times slower than fp32 ones on a CPU without bf16
   instructions, so there they are computed in fp32.
3. `matmul.py`: oneDNN reorders a weight for every matmul, which is much of a decoding step's time.
   Inside `constant_weights`, which the sampler enters, it does so once.
4. `layer_norm.py`: torch sums the gradient of a bf16 norm's weight in bf16. It is summed in fp32.

This is chosen by the device of its input:

5. `rms_norm.py`: torch's RMS norm keeps two fp32 copies of its input on a CPU. Ours keeps none.

These are constants, kept beside the code that they tune:

6. `BLOCK_ELEMENTS` in `layers/lm_head.py`: a block of logits is small enough for the CPU's cache.
7. `_NORM_BLOCK` in `state/optimizer.py`: the gradient norm is summed in short blocks, because a
   long sum loses digits on a CPU.
8. The message tags in `decoding/pipelining.py` and `delivery.py`: on a CPU, activations travel over
   the same gloo groups as sampled tokens and samples do, so tags keep them apart.

In the rest, the CPU takes a portable path that GPUs need too:

9. Attention is `layers/attention/portable.py`, as it is for fp32 on a GPU. Flash needs CUDA.
10. Every `FastKernel` keeps its plain form, as on a GPU where the fast form fails its check.
11. `DataParallel` in `state/data_parallel.py` exchanges whole buffers and overlaps nothing, as it
    does for a single replica. gloo's reduce-scatter and all-gather would copy the model.
12. Steps that only CUDA needs are skipped: pinning memory and waiting for streams (`transfer.py`,
    `state/optimizer.py`, `state/snapshot.py`), and setting up NCCL (`topology.py`).

The memory estimate imports this package, so nothing in it may import megatron.
"""

import torch

from nemo_like.engine.cpu.layer_norm import sum_norm_gradients_in_fp32
from nemo_like.engine.cpu.matmul import replace_kernels
from nemo_like.engine.cpu.megatron_tensors import redirect_megatron_tensors


def adapt_to_cpu(precision: str, has_bf16_instructions: bool) -> None:
    """Call this in a CPU rank, after the engine is imported and before the model is built."""
    redirect_megatron_tensors()
    if precision != "bf16":
        replace_kernels(torch.float32)
        return
    sum_norm_gradients_in_fp32()
    if not has_bf16_instructions:
        replace_kernels(torch.bfloat16)

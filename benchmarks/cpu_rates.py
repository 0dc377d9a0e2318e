"""The rates of one CPU rank, as the `plan` keys that describe any device.

Each comes from one operation by itself, and none from a training step. All ranks measure at once,
because in a job they also share the cores and the memory's bandwidth.
"""

import os
import tempfile
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from random_models import TINY
from transformers import LlamaConfig, LlamaModel

from nemo_like.engine.layers.attention.portable import portable_attention
from nemo_like.engine.layers.attention.sequences import AttentionOptions, PackedSequences
from nemo_like.runtime.hardware import claim_share

Shape = dict[str, Any]

TOKENS = 2048  # A microbatch on a CPU.
SAMPLE_TOKENS = 256
LARGE = 2**25  # Numbers in a tensor that no cache holds.


def measure_rates(shape: Shape, precision: str, ranks: int) -> dict[str, float]:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks, f"file://{folder}/store", shape, precision, results
        torch.multiprocessing.spawn(_measure_on_rank, arguments, nprocs=ranks)
    return results.get()


def _measure_on_rank(
    rank: int, ranks: int, store: str, shape: Shape, precision: str, results: Any
) -> None:
    claim_share("cpu", rank, ranks)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    rates = {
        "matmul_tflops": _matmul_flops_per_s(shape, dtype) / 1e12,
        "attention_tflops": _attention_flops_per_s(shape, dtype) / 1e12,
        "memory_gb_per_s": _memory_bytes_per_s() / 1e9,
        "layer_us": _layer_seconds(dtype) * 1e6,
        "launch_us": 0,  # The host is the device here, so `layer_us` has that time too.
    }
    if ranks > 1:
        large, small = torch.zeros(LARGE), torch.zeros(ranks)
        sent = 2 * large.nbytes * (ranks - 1) / ranks
        rates["link_gb_per_s"] = sent / _seconds(lambda: dist.all_reduce(large)) / 1e9
        rates["latency_us"] = _seconds(lambda: dist.all_reduce(small), repeats=200) * 1e6
    if rank == 0:
        results.put(rates)
    dist.destroy_process_group()


def _seconds(operation: Callable[[], object], repeats: int = 9) -> float:
    operation()
    dist.barrier()
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        operation()
        times.append(time.perf_counter() - started)
    return median(times)


def _matmul_flops_per_s(shape: Shape, dtype: torch.dtype) -> float:
    """The three products of each of a layer's four weights, forward and backward."""
    hidden, ffn = shape["hidden_size"], shape["intermediate_size"]
    queries = shape["num_attention_heads"] * shape["head_dim"]
    keys = shape["num_key_value_heads"] * shape["head_dim"]
    sizes = [(queries + 2 * keys, hidden), (hidden, queries), (2 * ffn, hidden), (hidden, ffn)]
    operands = []
    for rows, columns in sizes:
        shapes = (rows, columns), (TOKENS, columns), (TOKENS, rows)
        operands.append([torch.randn(size).to(dtype) for size in shapes])

    def multiply() -> None:
        for weight, inputs, grad in operands:
            torch.mm(inputs, weight.T)
            torch.mm(grad, weight)
            torch.mm(grad.T, inputs)

    return 6 * TOKENS * sum(rows * columns for rows, columns in sizes) / _seconds(multiply)


def _attention_flops_per_s(shape: Shape, dtype: torch.dtype) -> float:
    """The backward pass counts as 2.5 forward passes, as is usual."""
    heads, kv_heads = shape["num_attention_heads"], shape["num_key_value_heads"]
    dim = shape["head_dim"]
    q, k, v = (
        torch.randn(TOKENS, count, dim, dtype=dtype, requires_grad=True)
        for count in (heads, kv_heads, kv_heads)
    )
    offsets = list(range(0, TOKENS + 1, SAMPLE_TOKENS))
    sequences = PackedSequences(offsets, offsets, q.device)

    def attend() -> None:
        output = portable_attention(q, k, v, sequences, AttentionOptions())
        torch.autograd.grad(output, (q, k, v), output)

    return 3.5 * 2 * heads * dim * SAMPLE_TOKENS * TOKENS / _seconds(attend)


def _memory_bytes_per_s() -> float:
    source, target = torch.ones(LARGE), torch.ones(LARGE)
    return 3 * source.nbytes / _seconds(lambda: target.add_(source))


@torch.no_grad()
def _layer_seconds(dtype: torch.dtype) -> float:
    """One token through transformers' layers, which are too narrow to take time to multiply."""
    layers = 16
    config = LlamaConfig(**TINY | {"num_hidden_layers": layers}, attn_implementation="eager")
    model, token = LlamaModel(config).to(dtype), torch.zeros(1, 1, dtype=torch.int64)
    return _seconds(lambda: model(token), repeats=50) / layers

"""The rates of one CPU rank, as the `plan` keys that describe any device.

Each times one kind of work by itself, and none comes from the jobs that are then estimated. All
ranks measure at once, because in a job they also share the cores and the memory's bandwidth.
"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from gpu_workloads import GrpoWorkload
from harness import run_ours
from random_models import SMOLLM2_135M, TINY, write_model

from nemo_like.engine.layers.attention.portable import portable_attention
from nemo_like.engine.layers.attention.sequences import AttentionOptions, PackedSequences
from nemo_like.runtime.hardware import claim_share

Shape = dict[str, Any]

TOKENS = 2048  # A microbatch on a CPU.
SAMPLE_TOKENS = 256
LARGE = 2**26  # Numbers in a tensor that no cache holds.


def measure_rates(shape: Shape, precision: str, ranks: int) -> dict[str, float]:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks, f"file://{folder}/store", shape, precision, results
        torch.multiprocessing.spawn(_measure_on_rank, arguments, nprocs=ranks)
    # The host is the device here, so `layer_us` has the time of its launches too.
    return results.get() | {"layer_us": _layer_seconds(precision, ranks) * 1e6, "launch_us": 0}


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
    }
    if ranks > 1:
        large, small = torch.zeros(LARGE), torch.zeros(ranks)
        sent = 2 * large.nbytes * (ranks - 1) / ranks
        rates["link_gb_per_s"] = sent / _seconds(lambda: dist.all_reduce(large)) / 1e9
        rates["latency_us"] = _seconds(lambda: dist.all_reduce(small), repeats=200) * 1e6
    if rank == 0:
        results.put(rates)
    dist.destroy_process_group()


def _seconds(operation: Callable[[], object], repeats: int = 7) -> float:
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
    """One row times a large matrix, which is how decoding reads a weight."""
    weight, row = torch.randn(LARGE // 1024, 1024), torch.randn(1024)
    return weight.nbytes / _seconds(lambda: torch.mv(weight, row))


def _layer_seconds(precision: str, ranks: int) -> float:
    """Our sampler's pass through a layer that is too narrow to take any time to multiply."""
    layers, new_tokens = 32, 32
    shape = SMOLLM2_135M | TINY | {"num_hidden_layers": layers}
    job = GrpoWorkload(shape, ranks, 2, 8, new_tokens, timed_steps=3, warmup_steps=1)
    overrides = [*job.overrides(), f"parallel.dp={ranks}", f"precision={precision}", "device=cpu"]
    with tempfile.TemporaryDirectory() as folder:
        steps = run_ours(job.rows(), overrides, write_model(shape, Path(folder)))
    return median(row["time/generate_s"] for row in steps[1:]) / (layers * new_tokens)

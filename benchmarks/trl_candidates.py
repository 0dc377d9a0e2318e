"""The settings of TRL that may be its fastest on a GPU. The benchmark tries them in this order.

All use bf16 weights without fp32 copies, fused AdamW and TRL's chunked loss. That loss is always
on, and TRL refuses Liger's in its place, so Liger supplies only the norms, rotary and SwiGLU.
"""

from dataclasses import dataclass
from typing import Any

from gpu_workloads import GrpoWorkload, Row, SftWorkload

Settings = dict[str, Any]

_COMMON = {"num_train_epochs": 1, "learning_rate": 1e-6, "optim": "adamw_torch_fused"}
_LIGER = {"use_liger_kernel": True}
_CHECKPOINTING = {"gradient_checkpointing": True}


@dataclass(frozen=True)
class TrlCandidate:
    name: str
    rows: list[Row]
    settings: Settings


def _microbatches(rows: int, step_rows: int, attention: str) -> Settings:
    return {
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": max(1, round(step_rows / rows)),
        "model_init_kwargs": {
            "dtype": "bfloat16",
            "attn_implementation": attention,
            "use_kernels": False,  # transformers would download them from the hub.
        },
    }


def sft_candidates(workload: SftWorkload, rows: list[Row]) -> list[TrlCandidate]:
    steps = workload.warmup_steps + workload.timed_steps
    packs_a_step = round(sum(len(row["input_ids"]) for row in rows) / steps / workload.max_length)
    common = _COMMON | {
        "max_length": workload.max_length,
        "train_sampling_strategy": "sequential",
        "dataloader_num_workers": 2,
    }

    def padded(count: int, attention: str = "sdpa") -> Settings:
        return common | _microbatches(count, workload.batch_size, attention)

    def padding_free(count: int) -> Settings:
        return padded(count, "torch_varlen") | {"padding_free": True, "max_length": None}

    def packed(count: int, attention: str = "torch_varlen") -> Settings:
        # Packing puts the longest samples first, where only the warm-up would meet them.
        packing = {"packing": True, "shuffle_dataset": True}
        fixed_shape = {"pad_to_multiple_of": workload.max_length, "dataloader_drop_last": True}
        return common | _microbatches(count, packs_a_step, attention) | packing | fixed_shape

    # Without padding there is no mask, and only then does SDPA skip the masked half.
    unmasked = padded(1) | {"pad_to_multiple_of": None}
    whole_step = padding_free(workload.batch_size) | _CHECKPOINTING
    grouped_rows = _grouped_by_length(rows, workload.warmup_steps * workload.batch_size)
    return [
        TrlCandidate("padding-free, 8 rows, flash, Liger", rows, padding_free(8) | _LIGER),
        TrlCandidate("4 packs, flash, Liger", rows, packed(4) | _LIGER),
        TrlCandidate("1 row, SDPA, Liger", rows, unmasked | _LIGER),
        TrlCandidate("2 packs, flash, torch.compile", rows, packed(2) | {"compile_layers": True}),
        TrlCandidate("2 packs, flash, Liger", rows, packed(2) | _LIGER),
        TrlCandidate("2 packs, FlexAttention, Liger", rows, packed(2, "flex_attention") | _LIGER),
        TrlCandidate("4 rows grouped by length, SDPA", grouped_rows, padded(4)),
        TrlCandidate(
            "padding-free, all rows, flash, Liger, checkpointing", rows, whole_step | _LIGER
        ),
    ]


def _grouped_by_length(rows: list[Row], warmup_rows: int) -> list[Row]:
    """As group_by_length orders a long run. Sorting in two parts keeps the timed rows the same."""
    grouped = []
    for part in (rows[:warmup_rows], rows[warmup_rows:]):
        grouped += sorted(part, key=lambda row: len(row["input_ids"]), reverse=True)
    return grouped


def grpo_candidates(workload: GrpoWorkload, rows: list[Row]) -> list[TrlCandidate]:
    """Each generates the whole step at once. They differ in how, and in their microbatches."""
    completions = workload.prompts * workload.group_size
    common = _COMMON | {
        "reward": "dense",
        "num_generations": workload.group_size,
        "max_completion_length": workload.new_tokens,
        "shuffle_dataset": False,
    }

    def trained(count: int) -> Settings:
        return common | _microbatches(count, completions, "sdpa")

    # A static cache would gain nothing, because TRL never lets transformers compile the decoder.
    continuous = {"use_transformers_continuous_batching": True}
    graphs = continuous | {"transformers_continuous_batching_config": {"use_cuda_graph": True}}
    return [
        TrlCandidate("32 rows, Liger", rows, trained(32) | _LIGER),
        TrlCandidate("16 rows", rows, trained(16)),
        TrlCandidate("16 rows, continuous batching", rows, trained(16) | continuous),
        TrlCandidate("16 rows, continuous batching, CUDA graphs", rows, trained(16) | graphs),
        TrlCandidate(
            "all rows, Liger, checkpointing", rows, trained(completions) | _LIGER | _CHECKPOINTING
        ),
    ]

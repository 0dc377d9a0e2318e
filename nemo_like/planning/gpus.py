"""The GPUs that are known by name, with the figures of NVIDIA's data sheets.

`train/mfu` takes its peak from here, and task=plan all its rates.
"""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    memory_gb: float  # In GiB, without what error correction takes of GDDR memory.
    bf16_tflops: float  # Dense, with fp32 sums.
    fp32_tflops: float
    memory_gb_per_s: float
    link_gb_per_s: float  # To the node's other GPUs, one way: NVLink, or PCIe for a card.
    # The share of the bf16 peak that FlashAttention-2 reaches. No data sheet gives this.
    attention_share: float


# FlashAttention-2 was written for Ampere, and does not use the newer tensor cores' instructions.
# Only Hopper's share is measured: see docs/speed.md.
_AMPERE, _HOPPER, _BLACKWELL = 0.5, 0.24, 0.15

# A variant stands before its plain name, because the first one that matches counts.
GPUS = (
    Gpu("GB200", 186, 2500, 80, 8000, 900, _BLACKWELL),
    Gpu("B200", 180, 2250, 75, 7700, 900, _BLACKWELL),
    Gpu("GH200", 96, 989, 67, 4000, 450, _HOPPER),
    Gpu("H200 NVL", 141, 835, 60, 4800, 64, _HOPPER),
    Gpu("H200", 141, 989, 67, 4800, 450, _HOPPER),
    Gpu("H100 NVL", 94, 835, 60, 3900, 64, _HOPPER),
    Gpu("H100 PCIe", 80, 756, 51, 2000, 64, _HOPPER),
    Gpu("H100", 80, 989, 67, 3350, 450, _HOPPER),
    Gpu("A100 PCIe 40GB", 40, 312, 19.5, 1555, 32, _AMPERE),
    Gpu("A100 PCIe", 80, 312, 19.5, 1935, 32, _AMPERE),
    Gpu("A100 40GB", 40, 312, 19.5, 1555, 300, _AMPERE),
    Gpu("A100", 80, 312, 19.5, 2039, 300, _AMPERE),
    Gpu("L40S", 45, 362, 91.6, 864, 32, _AMPERE),
    Gpu("A10", 22.5, 125, 31.2, 600, 32, _AMPERE),
    Gpu("L4", 22.5, 121, 30.3, 300, 32, _AMPERE),
)


def find_gpu(name: str) -> Gpu | None:
    """By a name such as h100, a100-40gb or NVIDIA H100 80GB HBM3."""
    for gpu in GPUS:
        if _words(gpu.name) <= _words(name):  # Whole words only, as an A100 is no A10.
            return gpu
    return None


def _words(name: str) -> set[str]:
    """A size loses its unit, so that 40, 40G and 40 GB name the same card as 40GB."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    return {re.sub(r"^(\d+)g(i?b)?$", r"\1", word) for word in words}

"""The `parallel` and `packing` keys: how the work is laid out on the ranks.

They change the speed and the memory of a job, and never its result.
"""

from dataclasses import dataclass

from nemo_like.config.fields import setting


@dataclass(frozen=True)
class ParallelConfig:
    """How the model and the batch are divided among the ranks. See docs/parallelism.md#layouts."""

    tp: int = setting(
        1,
        "The tensor parallel size: how many ranks share each layer's heads and MLP, and the "
        "vocabulary.",
        low=1,
    )
    pp: int = setting(
        1, "The pipeline parallel size: how many ranks the layers are divided among.", low=1
    )
    cp: int = setting(
        1, "The context parallel size: how many ranks share each sample's tokens.", low=1
    )
    dp: int | None = setting(
        None,
        "The data parallel size: how many replicas of the model share a batch.",
        low=1,
        automatic="as many as fill the GPUs or the launcher's ranks, or else 1 on a CPU",
    )
    ep: int = setting(
        1,
        "The expert parallel size: how many ranks the experts are divided among. It adds no ranks.",
        low=1,
    )
    vpp: int = setting(1, "The number of interleaved stages on each pipeline rank.", low=1)
    sp: bool = setting(
        True,
        "Whether to use sequence parallelism, which also splits the tokens in the norms and "
        "residuals. It applies only when `parallel.tp` is above 1.",
    )
    stage_layers: list[int] | None = setting(
        None,
        "The number of layers in each stage, of which there are `pp` times `vpp`.",
        automatic="fewer in the last stage, which also has the LM head",
    )

    @property
    def replica_size(self) -> int:
        """The ranks that work on one microbatch."""
        return self.tp * self.pp * self.cp

    @property
    def sequence_parallel(self) -> bool:
        return self.sp and self.tp > 1

    @property
    def pad_multiple(self) -> int:
        """Each sample pads to this, so that CP's zigzag and SP split it evenly."""
        multiple = 1
        if self.cp > 1:
            multiple *= 2 * self.cp
        if self.sequence_parallel:
            multiple *= self.tp
        return multiple


@dataclass(frozen=True)
class PackingConfig:
    """How samples are put into microbatches. See docs/parallelism.md#packing."""

    name: str = setting(
        "packed",
        "`packed` lays samples end to end, and `padded` pads each to the longest in its "
        "microbatch. The group `packing=` sets it.",
        choices=["packed", "padded"],
    )
    max_tokens: int | None = setting(
        None,
        "The most tokens in a microbatch, padding included, before context parallelism splits it. "
        "The default always has room for the longest sample (docs/gpu.md#sizes-and-memory).",
        low=1,
        automatic="chosen from a GPU's memory, or on a CPU from the samples' lengths",
    )
    rows: int | None = setting(
        None,
        "The number of rows in a microbatch. It needs `packing=padded`.",
        low=1,
        automatic="as many as fit",
    )
    share_prompts: bool = setting(
        True,
        "Whether a prompt that several samples share is computed only once "
        "(docs/parallelism.md#shared-prompts).",
    )

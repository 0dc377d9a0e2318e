"""Where each of this rank's parameters lies in Hugging Face's tensors.

Loading, checkpoints and export all go through this one mapping, so whatever is stored is in
Hugging Face's names and shapes, and knows nothing of the layout that wrote it.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_like.config import LoraConfig
from nemo_like.engine.layers.lora import ColumnLinear, RowLinear
from nemo_like.engine.layers.stage import Stage
from nemo_like.models.adapters import TOKEN_ROWS, InitialAdapters, token_lr_factor, trained_tokens
from nemo_like.models.families import EMBEDDING, LM_HEAD, Shapes
from nemo_like.models.weight_files import WeightFiles

# Megatron's module: how TP splits it, and the Hugging Face modules that it is made of.
_LAYER = {
    "input_layernorm": ("whole", ["input_layernorm"]),
    "self_attention.linear_qkv": ("qkv", [f"self_attn.{x}_proj" for x in "qkv"]),
    "self_attention.linear_proj": ("columns", ["self_attn.o_proj"]),
    "self_attention.q_layernorm": ("whole", ["self_attn.q_norm"]),
    "self_attention.k_layernorm": ("whole", ["self_attn.k_norm"]),
    "pre_mlp_layernorm": ("whole", ["post_attention_layernorm"]),
    "mlp.linear_fc1": ("rows", ["mlp.gate_proj", "mlp.up_proj"]),
    "mlp.linear_fc2": ("columns", ["mlp.down_proj"]),
    "mlp.router": ("whole", ["mlp.gate"]),
    "mlp.experts_fc1": ("own", ["mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"]),
    "mlp.experts_fc2": ("own", ["mlp.experts.{}.down_proj"]),
}
_PARAMETER = re.compile(r"decoder\.layers\.(\d+)\.(.+)\.(\w+)")


@dataclass(frozen=True)
class Piece:
    """A rectangle of a Hugging Face tensor, and a view of the local memory that holds it."""

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    data: Tensor

    @property
    def region(self) -> tuple[slice, ...]:
        sizes = zip(self.offset, self.data.shape, strict=True)
        return tuple(slice(start, start + size) for start, size in sizes)


@dataclass(frozen=True)
class _Band:
    """Consecutive rows of a parameter that come from one tensor."""

    name: str
    shape: tuple[int, ...]
    local_row: int
    rows: int
    source_row: int
    source_column: int = 0


@dataclass(frozen=True)
class Placement:
    parameter: Tensor
    bands: list[_Band]
    is_copy: bool  # Another TP rank or stage holds the same values.
    lr_factor: float

    def pieces(self, values: Tensor, start: int = 0) -> Iterator[Piece]:
        """Name the parts of `values`, which stand for the flattened parameter from `start` on."""
        flat, dims = values.detach().view(-1), self.parameter.dim()
        width = self.parameter[0].numel()
        for band in self.bands:
            at = max(start, band.local_row * width)
            stop = min(start + len(flat), (band.local_row + band.rows) * width)
            # An optimizer shard may begin and end in mid-row.
            while at < stop:
                row, column = divmod(at, width)
                whole_rows = 0 if column else (stop - at) // width
                size = (whole_rows, width) if whole_rows else (1, min(width - column, stop - at))
                end = at + size[0] * size[1]
                offset = (band.source_row + row - band.local_row, band.source_column + column)
                data = flat[at - start : end - start].view(size[:dims])
                yield Piece(band.name, band.shape, offset[:dims], data)
                at = end


def place(stage: Stage, adapters: Shapes) -> list[Placement]:
    shapes, placements = stage.architecture.tensor_shapes() | adapters, []
    for name, parameter in stage.named_parameters():
        split, sources = _sources(name, stage)
        if split == "tokens":
            own = stage.get_submodule(name.rpartition(".")[0]).own
            shape, count = shapes[sources[0]], own.stop - own.start
            bands = [_Band(sources[0], shape, own.start, count, own.start)]
        else:
            bands = list(_bands(split, {key: shapes[key] for key in sources}, parameter, stage))
        repeated = split == "whole" and stage.topology.tp.rank() > 0
        is_copy = repeated or getattr(parameter, "shared", False)
        lr_factor = token_lr_factor(stage.architecture) if split == "tokens" else 1.0
        placements.append(Placement(parameter, bands, is_copy, lr_factor))
    return placements


def add_adapters(stage: Stage, lora: LoraConfig, adapters: Shapes) -> None:
    """Freeze the stage, and give it those of the `adapters` that belong to its modules."""
    stage.requires_grad_(False)
    if tokens := trained_tokens(lora):
        stage.train_token_rows(tokens)
    shapes = stage.architecture.tensor_shapes()
    for name, module in stage.decoder.layers.named_modules(prefix="decoder.layers"):
        if not isinstance(module, ColumnLinear | RowLinear):
            continue
        split, sources = _sources(f"{name}.weight", stage)
        if sources[0].replace(".weight", ".lora_A.weight") in adapters:
            bands = _bands(split, {key: shapes[key] for key in sources}, module.weight, stage)
            part_of_row = [sources.index(band.name) for band in bands for _ in range(band.rows)]
            module.adapt(lora.rank, lora.scale, len(sources), part_of_row)


def load_pieces(pieces: Iterable[Piece], files: WeightFiles, adapters: InitialAdapters) -> None:
    for piece in pieces:
        source = adapters if piece.name in adapters.shapes else files
        piece.data.copy_(source.read(piece.name, piece.region))


@torch.no_grad()
def load_weights(
    placements: Iterable[Placement], files: WeightFiles, adapters: InitialAdapters
) -> None:
    for placement in placements:
        placement.parameter.zero_()  # The vocabulary's padding rows are in no file.
        load_pieces(placement.pieces(placement.parameter), files, adapters)


def _sources(name: str, stage: Stage) -> tuple[str, list[str]]:
    if match := _PARAMETER.fullmatch(name):
        layer, kind = int(match[1]), match[3]
        split, modules = _LAYER[match[2]]
        if split == "own":
            experts = stage.decoder.layers[layer].mlp.own_experts
            modules = [module.format(expert) for expert in experts for module in modules]
        if kind.startswith("lora_"):
            # The factor that touches the split side of the weight is split with it.
            split = split if (kind == "lora_A") == (split == "columns") else "whole"
            kind += ".weight"
        prefix = f"model.layers.{stage.layer_range[layer]}"
        return split, [f"{prefix}.{module}.{kind}" for module in modules]
    if ".trained_rows." in name:
        [table] = _sources(name.partition(".trained_rows.")[0] + ".weight", stage)[1]
        return "tokens", [TOKEN_ROWS[table]]
    return {
        "embedding.word_embeddings.weight": ("rows", [EMBEDDING]),
        "decoder.final_layernorm.weight": ("whole", ["model.norm.weight"]),
        "output_layer.weight": ("rows", [EMBEDDING if stage.architecture.tied else LM_HEAD]),
    }[name]


def _bands(
    split: str, sources: dict[str, tuple[int, ...]], parameter: Tensor, stage: Stage
) -> Iterator[_Band]:
    rank, rows = stage.topology.tp.rank(), len(parameter)
    if split == "qkv":
        # Megatron stacks q, k and v for one KV head after another, and TP cuts that stack evenly.
        top = -rank * rows
        for head in range(stage.architecture.kv_heads):
            for name, shape in sources.items():
                height = shape[0] // stage.architecture.kv_heads
                first, last = max(top, 0), min(top + height, rows)
                if first < last:
                    yield _Band(name, shape, first, last - first, head * height + first - top)
                top += height
        return
    rows //= len(sources)
    for index, (name, shape) in enumerate(sources.items()):
        row = rank * rows if split == "rows" else 0
        column = rank * parameter.size(1) if split == "columns" else 0
        yield _Band(name, shape, index * rows, min(rows, shape[0] - row), row, column)

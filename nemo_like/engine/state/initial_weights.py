"""Gives a newly built stage its LoRA adapters, and the weights that training starts from.

A rank reads only the pieces that it holds, so no rank needs memory for the whole model.
"""

from collections.abc import Iterable

import torch

from nemo_like.config.lora import LoraConfig
from nemo_like.engine.layers.megatron_stage import MegatronStage
from nemo_like.engine.layers.stage import Stage
from nemo_like.engine.layers.transformers_stage.stage import TransformersStage
from nemo_like.engine.state import megatron_mapping, transformers_mapping
from nemo_like.engine.state.adapter_mapping import adapt_experts, adapt_tables
from nemo_like.engine.state.weight_mapping import ParameterMapping, TensorPiece
from nemo_like.models.adapters import InitialAdapters
from nemo_like.models.architecture import Shapes
from nemo_like.models.weight_files import WeightFiles


def adapt_and_map(stage: Stage, lora: LoraConfig, adapter_shapes: Shapes) -> list[ParameterMapping]:
    """Under LoRA, freeze a new stage and give it its adapters. Returns all of its parameters."""
    if lora.rank:
        stage.requires_grad_(False)
    if isinstance(stage, TransformersStage):
        transformers_mapping.add_adapters(stage, lora, adapter_shapes)
        mappings = transformers_mapping.map_parameters(stage)
    else:
        assert isinstance(stage, MegatronStage)
        megatron_mapping.add_adapters(stage, lora, adapter_shapes)
        mappings = megatron_mapping.map_parameters(stage, adapter_shapes)
    if lora.rank:
        mappings += adapt_tables(stage, lora, adapter_shapes)
        mappings += adapt_experts(stage, lora, adapter_shapes)
    return mappings


@torch.no_grad()
def load_buffers(stage: Stage, files: WeightFiles) -> None:
    for name, buffer in stage.stored_buffers().items():
        buffer.copy_(files.read(name, (slice(None),) * buffer.dim()))


@torch.no_grad()
def load_weights(
    mappings: Iterable[ParameterMapping], files: WeightFiles, adapters: InitialAdapters
) -> None:
    for mapping in mappings:
        mapping.parameter.zero_()  # The vocabulary's padding rows are in no file.
        load_pieces(mapping.pieces(mapping.parameter), files, adapters)


def load_pieces(
    pieces: Iterable[TensorPiece], files: WeightFiles, adapters: InitialAdapters
) -> None:
    for piece in pieces:
        source = adapters if piece.name in adapters.shapes else files
        piece.data.copy_(source.read(piece.name, piece.region))

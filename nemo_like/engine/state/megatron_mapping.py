"""Where the parameters of a stage of megatron's layers lie in Hugging Face's tensors.

megatron fuses several of those tensors into one parameter, and has its own names for them.
"""

import re
from enum import Enum, auto

from nemo_like.config.lora import LoraConfig
from nemo_like.engine.layers.linear import ColumnLinear, RowLinear
from nemo_like.engine.layers.megatron_stage import MegatronStage
from nemo_like.engine.state.weight_mapping import ParameterMapping, RowBand
from nemo_like.models.architecture import Shapes
from nemo_like.models.families import EMBEDDING, LM_HEAD


class _Sharding(Enum):
    """Which part of its Hugging Face tensors a rank's parameter holds."""

    REPLICATED = auto()  # All of each tensor, as does every other TP rank.
    ROWS = auto()  # This TP rank's rows of each tensor.
    COLUMNS = auto()  # This TP rank's columns.
    QKV = auto()  # This TP rank's rows of q, k and v, interleaved by KV head.
    EXPERTS = auto()  # All of each tensor, but only for this EP rank's experts.


# For each of megatron's modules in a layer, the Hugging Face modules that it is made of.
_LAYER_MODULES = {
    "input_layernorm": (_Sharding.REPLICATED, ["input_layernorm"]),
    "self_attention.linear_qkv": (
        _Sharding.QKV,
        ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    ),
    "self_attention.linear_proj": (_Sharding.COLUMNS, ["self_attn.o_proj"]),
    "self_attention.q_layernorm": (_Sharding.REPLICATED, ["self_attn.q_norm"]),
    "self_attention.k_layernorm": (_Sharding.REPLICATED, ["self_attn.k_norm"]),
    "pre_mlp_layernorm": (_Sharding.REPLICATED, ["post_attention_layernorm"]),
    "mlp.linear_fc1": (_Sharding.ROWS, ["mlp.gate_proj", "mlp.up_proj"]),
    "mlp.linear_fc2": (_Sharding.COLUMNS, ["mlp.down_proj"]),
    "mlp.router": (_Sharding.REPLICATED, ["mlp.gate"]),
    "mlp.experts_fc1": (_Sharding.EXPERTS, ["mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"]),
    "mlp.experts_fc2": (_Sharding.EXPERTS, ["mlp.experts.{}.down_proj"]),
}
_LAYER_PARAMETER = re.compile(r"decoder\.layers\.(?P<layer>\d+)\.(?P<module>.+)\.(?P<kind>\w+)")


def add_adapters(stage: MegatronStage, lora: LoraConfig, adapter_shapes: Shapes) -> None:
    """Give the stage those of the adapters that belong to its linear layers."""
    shapes = stage.architecture.tensor_shapes()
    for name, module in stage.decoder.layers.named_modules(prefix="decoder.layers"):
        if not isinstance(module, ColumnLinear | RowLinear):
            continue
        # The modules that megatron fuses into one layer are adapted all together, or not at all.
        fused_weights = _hf_names(stage, f"{name}.weight")
        if fused_weights[0].replace(".weight", ".lora_A.weight") not in adapter_shapes:
            continue
        module_of_row = []
        for band in _row_bands(stage, f"{name}.weight", shapes):
            module_of_row += [fused_weights.index(band.hf_name)] * band.row_count
        module.add_adapter(lora.rank, lora.scale, len(fused_weights), module_of_row)


def map_parameters(stage: MegatronStage, adapter_shapes: Shapes) -> list[ParameterMapping]:
    shapes = stage.architecture.tensor_shapes() | adapter_shapes
    mappings = []
    for name, parameter in stage.named_parameters():
        sharding, _ = _origin(stage, name)
        is_copy = getattr(parameter, "shared", False)  # The last stage's copy of a tied embedding.
        if sharding is _Sharding.REPLICATED and stage.topology.tp.rank() > 0:
            is_copy = True
        bands = _row_bands(stage, name, shapes)
        mappings.append(ParameterMapping(parameter, bands, is_copy, 1.0))
    return mappings


def _hf_names(stage: MegatronStage, name: str) -> list[str]:
    """The Hugging Face tensors that the stage's parameter of this name is made of."""
    _, names = _origin(stage, name)
    return names


def _row_bands(stage: MegatronStage, name: str, shapes: Shapes) -> list[RowBand]:
    """The bands of the stage's parameter of this name. `shapes` are Hugging Face's."""
    sharding, names = _origin(stage, name)
    parameter = stage.get_parameter(name)
    if sharding is _Sharding.QKV:
        return _qkv_bands(stage, len(parameter), names, shapes)

    # The parameter is a stack of equal parts, one from each tensor.
    rows_each = len(parameter) // len(names)
    hf_row = hf_column = 0
    if sharding is _Sharding.ROWS:
        hf_row = stage.topology.tp.rank() * rows_each
    elif sharding is _Sharding.COLUMNS:
        hf_column = stage.topology.tp.rank() * parameter.size(1)
    bands = []
    for index, hf_name in enumerate(names):
        shape = shapes[hf_name]
        row_count = min(rows_each, shape[0] - hf_row)  # Fewer where the vocabulary is padded.
        bands.append(RowBand(hf_name, shape, index * rows_each, row_count, hf_row, hf_column))
    return bands


def _qkv_bands(
    stage: MegatronStage, local_rows: int, names: list[str], shapes: Shapes
) -> list[RowBand]:
    """megatron stacks q, k and v for one KV head after another, and TP cuts that stack evenly."""
    kv_heads = stage.architecture.kv_heads
    bands = []
    # Walk down the whole stack, counting rows from this rank's first. Those above it are negative.
    top = -stage.topology.tp.rank() * local_rows
    for head in range(kv_heads):
        for hf_name in names:
            height = shapes[hf_name][0] // kv_heads
            start = max(top, 0)
            stop = min(top + height, local_rows)
            if start < stop:
                hf_row = head * height + start - top
                bands.append(RowBand(hf_name, shapes[hf_name], start, stop - start, hf_row))
            top += height
    return bands


def _origin(stage: MegatronStage, name: str) -> tuple[_Sharding, list[str]]:
    """How a parameter is sharded, and the names of its Hugging Face tensors."""
    if match := _LAYER_PARAMETER.fullmatch(name):
        return _origin_in_layer(stage, int(match["layer"]), match["module"], match["kind"])
    head = EMBEDDING if stage.architecture.tied else LM_HEAD
    outside_layers = {
        "embedding.word_embeddings.weight": (_Sharding.ROWS, [EMBEDDING]),
        "decoder.final_layernorm.weight": (_Sharding.REPLICATED, ["model.norm.weight"]),
        "output_layer.weight": (_Sharding.ROWS, [head]),
    }
    return outside_layers[name]


def _origin_in_layer(
    stage: MegatronStage, layer: int, module: str, kind: str
) -> tuple[_Sharding, list[str]]:
    """`layer` counts within the stage. `kind` is "weight", "bias", "lora_A" or "lora_B"."""
    sharding, hf_modules = _LAYER_MODULES[module]
    if sharding is _Sharding.EXPERTS:
        templates = hf_modules
        hf_modules = []
        for expert in stage.decoder.layers[layer].mlp.local_experts:
            hf_modules += [template.format(expert) for template in templates]
    if kind.startswith("lora_"):
        # A has the weight's columns, and B its rows. Only the one on the side that TP cuts is cut.
        sharded_factor = "lora_A" if sharding is _Sharding.COLUMNS else "lora_B"
        if kind != sharded_factor:
            sharding = _Sharding.REPLICATED
        kind += ".weight"
    prefix = f"model.layers.{stage.layer_range[layer]}"
    return sharding, [f"{prefix}.{hf_module}.{kind}" for hf_module in hf_modules]

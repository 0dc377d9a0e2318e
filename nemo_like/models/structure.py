"""The `Architecture` of any of transformers' models, read from its modules and not from a table.

We need to know which modules attend, which mix tokens in another way, and which are experts. These
are found by the interfaces that transformers gives them. The check before step 1 then shows that
nothing was missed.
"""

import inspect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

from nemo_like.models.architecture import Architecture, AttentionSizes, LayerSizes, Shapes
from nemo_like.models.balancing import balanced_routers
from nemo_like.models.lora_targets import read_lora_targets
from nemo_like.models.mixer_sizes import count_state_values
from nemo_like.models.outline import Outline, trace_outline
from nemo_like.models.saved_tensors import SavedTensors, read_saved_tensors
from nemo_like.models.skeleton import build_skeleton, layer_list, unsupported
from nemo_like.models.tensor_parallel import Split, read_splits

# A module that mixes tokens must remember them when it decodes, so it takes one of these.
CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
_KV_PROJECTIONS = ("k_proj", "v_proj")
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_UNSTATED_CONTEXT = 2**20  # For a model without positions, such as Mamba.


@dataclass(frozen=True)
class LayerStructure(LayerSizes):
    """Modules go by their names within the layer."""

    attention_modules: tuple[str, ...]
    mixers: tuple[str, ...]  # They mix tokens outside the attention interface, as Mamba does.
    expert_modules: tuple[str, ...]  # Each holds all of its experts' weights, stacked.
    transposes_experts: bool  # An expert's matrices are [inputs, outputs].
    linears: tuple[str, ...]
    lora_targets: dict[str, tuple[str, ...]]  # The linear layers of `attention` and of `mlp`.
    planned_splits: dict[str, Split]
    router: str | None = None  # The module that chooses the experts, if it does so by a top-k.
    saved_tensors: dict[str, SavedTensors] = field(default_factory=dict)

    def splits(self, tp: int) -> dict[str, Split]:
        """With more ranks than KV heads, every rank gets all keys and values, and picks its own."""
        if tp == 1:
            return {}
        splits = dict(self.planned_splits)
        if self.attention and self.attention.kv_heads % tp:
            for name, split in splits.items():
                if split is Split.OUTPUTS and name.endswith(_KV_PROJECTIONS):
                    splits[name] = Split.GATHERED_OUTPUTS
        return splits

    def head_split(self, tp: int) -> int:
        """It is 1 where the plan gathers a fused projection's outputs, as Phi-3's does."""
        for name, split in self.splits(tp).items():
            if split is Split.OUTPUTS and name.rpartition(".")[0] in self.attention_modules:
                return tp
        return 1

    def splits_evenly(self, tp: int) -> bool:
        for name, split in self.splits(tp).items():
            if self.shapes[f"{name}.weight"][split.dim] % tp:
                return False
            is_in_attention = name.rpartition(".")[0] in self.attention_modules
            if self.attention and is_in_attention and split is Split.OUTPUTS:
                heads, kv_heads = self.attention.heads, self.attention.kv_heads
                if heads % tp or (kv_heads % tp and tp % kv_heads):
                    return False
        return True

    def is_expert_weight(self, name: str) -> bool:
        return name.rpartition(".")[0] in self.expert_modules


@dataclass(frozen=True, kw_only=True)
class TransformersArchitecture(Architecture):
    layer_structures: tuple[LayerStructure, ...]
    outer_shapes: Shapes  # The parameters outside the layers, but for the head's weight.
    head_shape: tuple[int, ...]
    buffer_shapes: Shapes  # These tensors are in the files too, but are not trained.
    aliases: dict[str, str]  # For a parameter with several names, the one that we use.
    outline: Outline
    routers: dict[str, int]  # Those of its balancing loss, and which output is each one's logits.
    shares_between_layers: bool  # Some layers use the weights, or keys and values, of others.

    def layer_sizes(self, index: int) -> LayerStructure:
        return self.layer_structures[index]

    def tensor_shapes(self) -> Shapes:
        shapes = dict(self.outer_shapes)
        for layer in self.layer_structures:
            for name, shape in layer.shapes.items():
                if f"{layer.name}.{name}" not in self.aliases:
                    shapes[f"{layer.name}.{name}"] = shape
        if not self.tied:
            shapes[self.head] = self.head_shape
        return shapes

    @cached_property
    def first_alike(self) -> tuple[int, ...]:
        unnamed = [replace(layer, name="") for layer in self.layer_structures]
        return tuple(map(unnamed.index, unnamed))

    def weights_per_token(self, index: int) -> int:
        layer = self.layer_structures[index]
        total = 0
        for name, shape in layer.shapes.items():
            if not layer.is_expert_weight(name):
                total += math.prod(shape) if len(shape) > 1 else 0
            elif len(shape) > 2:  # The others are biases.
                total += math.prod(shape[1:]) * self.experts_per_token
        return total

    def splits_evenly(self, tp: int) -> bool:
        return all(self.for_each_layer(lambda index: self.layer_sizes(index).splits_evenly(tp)))

    @property
    def routed_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layer_structures) if layer.router]

    @property
    def has_mixers(self) -> bool:
        return any(layer.mixers for layer in self.layer_structures)

    @property
    def pipeline_obstacle(self) -> str | None:
        if self.shares_between_layers:
            return "its layers share weights, or keys and values"
        return self.outline.pipeline_obstacle


def read_structure(whole_config: PreTrainedConfig) -> TransformersArchitecture:
    model = build_skeleton(whole_config)
    config = model.config.get_text_config(decoder=True)
    _require_attention_interface(model)
    outline = trace_outline(whole_config)
    list_name, modules = layer_list(model)
    layers = []
    for index, module in enumerate(modules):
        attention = _attention_sizes(module, config, index, outline.windows[index])
        layers.append(_read_layer(module, f"{list_name}.{index}", attention, model.tp_plan))
    layers = _with_memory_sizes(layers, model, outline.width)
    if not any(layer.attention or layer.mixers for layer in layers):
        raise unsupported("its layers use neither transformers' attention interface nor its cache")

    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if names.get(embedding) not in outline.token_tables:
        raise unsupported("it does not look its token ids up in one embedding")
    head_name = f"{names[head]}.weight"
    outer_shapes, buffer_shapes, aliases = _read_tensors(model, list_name)
    outer_shapes.pop(head_name, None)
    aliases.pop(head_name, None)
    shares_weights = any(name.startswith(f"{list_name}.") for name in aliases)

    with_attention = [layer.attention for layer in layers if layer.attention]
    attention = with_attention[0] if with_attention else AttentionSizes(0, 0, 0, 0)
    experts = _expert_count(layers)
    rope_types = _rope_types(config)
    return TransformersArchitecture(
        layers=len(layers),
        hidden=outline.width,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_dim=attention.key_dim,
        vocab=len(head.weight),
        context=_first_of(config, ["max_position_embeddings"], _UNSTATED_CONTEXT),
        tied=head.weight is embedding.weight,
        experts=experts,
        experts_per_token=_first_of(config, _TOP_K_KEYS, 1) if experts else 1,
        embedding=f"{names[embedding]}.weight",
        head=head_name,
        rope_switch=rope_types.get("longrope", {}).get("original_max_position_embeddings"),
        # A table of positions ends. Dynamic RoPE changes with the samples that came before.
        context_is_limit="dynamic" in rope_types or _has_position_table(model, outline),
        layer_structures=tuple(layers),
        outer_shapes=outer_shapes,
        head_shape=tuple(head.weight.shape),
        buffer_shapes=buffer_shapes,
        aliases=aliases,
        outline=outline,
        routers=balanced_routers(model),
        shares_between_layers=shares_weights or bool(getattr(config, "num_kv_shared_layers", 0)),
    )


def is_within(name: str, modules: Iterable[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


def cache_argument(module: nn.Module) -> str | None:
    """The name under which a module's forward pass takes transformers' cache, if it does."""
    parameters = inspect.signature(type(module).forward).parameters
    for name in CACHE_ARGUMENTS:
        if name in parameters:
            return name
    return None


def _attends(module: nn.Module) -> bool:
    """Whether its forward pass calls the attention interface."""
    return "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(module).forward).__code__.co_names


def _mixes(module: nn.Module) -> bool:
    """Whether it takes a cache for its own use, and not as a layer that hands it on."""
    if isinstance(module, GradientCheckpointingLayer) and _has_part_with_cache(module):
        return False
    return cache_argument(module) is not None and not any(map(_attends, module.modules()))


def _has_part_with_cache(module: nn.Module) -> bool:
    return any(map(cache_argument, module.children()))


def _require_known_token_mixing(
    layer: nn.Module, attention_modules: list[str], mixers: list[str]
) -> None:
    """The check before step 1 would refuse these too, but could not name the cause."""
    for name, module in layer.named_modules():
        if name in mixers and is_within(name, attention_modules) and _takes_positions(module):
            raise unsupported(
                f"its attention is sparse: {name} chooses or compresses the keys that a query sees"
            )
        is_mixed = name in mixers or is_within(name, mixers)
        if isinstance(module, nn.Conv1d) and module.kernel_size > (1,) and not is_mixed:
            raise unsupported(f"its {name} mixes tokens, but does not use transformers' cache")


def _takes_positions(module: nn.Module) -> bool:
    return any("position" in name for name in inspect.signature(type(module).forward).parameters)


def _require_attention_interface(model: PreTrainedModel) -> None:
    if not model._can_set_attn_implementation():
        raise unsupported("it does not use transformers' attention interface")


def _read_layer(
    layer: nn.Module, layer_name: str, attention: AttentionSizes | None, tp_plan: dict[str, str]
) -> LayerStructure:
    attention_modules, expert_modules, linears = [], [], []
    mixers: list[str] = []
    for name, module in layer.named_modules():
        if _attends(module):
            attention_modules.append(name)
        elif hasattr(module, "is_concatenated"):  # The experts interface adds this attribute.
            expert_modules.append(name)
        elif isinstance(module, nn.Linear):
            linears.append(name)
        elif _mixes(module):
            is_in_mixer = is_within(name, mixers)
            if name and not is_in_mixer:
                mixers.append(name)
    _require_known_token_mixing(layer, attention_modules, mixers)
    splits = read_splits(layer, layer_name, tp_plan)
    # Under SP these see all tokens, where a router's choices are kept for a TP rank's share.
    blocks = [*attention_modules, *mixers, *(name.rpartition(".")[0] for name in splits)]
    return LayerStructure(
        name=layer_name,
        shapes={name: tuple(weight.shape) for name, weight in layer.named_parameters()},
        attention=attention,
        attention_modules=tuple(attention_modules),
        mixers=tuple(mixers),
        expert_modules=tuple(expert_modules),
        transposes_experts=any(layer.get_submodule(name).is_transposed for name in expert_modules),
        linears=tuple(linears),
        lora_targets=read_lora_targets(layer, attention_modules + mixers),
        planned_splits=splits,
        router=_find_router(layer, blocks) if expert_modules else None,
    )


def _find_router(layer: nn.Module, blocks: list[str]) -> str | None:
    routers = []
    for name, module in layer.named_modules():
        calls_top_k = "topk" in inspect.unwrap(type(module).forward).__code__.co_names
        if name and calls_top_k and name not in blocks and not is_within(name, blocks):
            routers.append(name)
    return routers[0] if len(routers) == 1 else None


def _with_memory_sizes(
    layers: list[LayerStructure], model: PreTrainedModel, width: int
) -> list[LayerStructure]:
    by_shapes: dict[str, LayerStructure] = {}  # Running modules is slow, and most layers are alike.
    sized = []
    for layer in layers:
        kind = repr(layer.shapes)
        if kind not in by_shapes:
            by_shapes[kind] = _measure(layer, model, width)
        like = by_shapes[kind]
        sized.append(
            replace(layer, state_values=like.state_values, saved_tensors=like.saved_tensors)
        )
    return sized


def _measure(layer: LayerStructure, model: PreTrainedModel, width: int) -> LayerStructure:
    module = model.get_submodule(layer.name)
    state_values = 0
    for mixer in map(module.get_submodule, layer.mixers):
        argument = cache_argument(mixer)
        assert argument
        state_values += count_state_values(mixer, argument, model.config, width)
    saved = read_saved_tensors(module, layer.attention_modules, layer.mixers, width)
    return replace(layer, state_values=state_values, saved_tensors=saved)


def _attention_sizes(
    layer: nn.Module, config: PreTrainedConfig, index: int, window: int | None
) -> AttentionSizes | None:
    module = next(filter(_attends, layer.modules()), None)
    if module is None:
        return None
    if config.is_heterogeneous:
        config = config.per_layer_config[index]
    heads = _first_of(module, ["num_heads", "num_attention_heads"], 0) or config.num_attention_heads
    key_dim = _first_of(module, ["qk_head_dim", "head_dim"], config.hidden_size // heads)
    return AttentionSizes(
        heads=heads,
        kv_heads=heads // _first_of(module, ["num_key_value_groups"], 1),
        key_dim=key_dim,
        value_dim=_first_of(module, ["v_head_dim"], key_dim),
        window=window,
        has_soft_cap=getattr(module, "attn_logit_softcapping", None) is not None,
    )


def _read_tensors(model: nn.Module, list_name: str) -> tuple[Shapes, Shapes, dict[str, str]]:
    """The parameters outside the layers, the stored buffers, and the aliases."""
    outer: Shapes = {}
    buffers: Shapes = {}
    aliases = {}
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor not in first_names:
            buffers[name] = tuple(tensor.shape)
        elif first_names[tensor] != name:
            aliases[name] = first_names[tensor]
        elif not name.startswith(f"{list_name}."):
            outer[name] = tuple(tensor.shape)
    return outer, buffers, aliases


def _expert_count(layers: list[LayerStructure]) -> int:
    counts = set()
    for layer in layers:
        for name in layer.expert_modules:
            counts.add(layer.shapes[f"{name}.down_proj"][0])
    if len(counts) > 1:
        raise unsupported("its layers have different numbers of experts")
    return max(counts, default=0)


def _rope_types(config: PreTrainedConfig) -> dict[str, dict[str, Any]]:
    """The settings of each type of RoPE in the model. Each kind of layer may have its own."""
    rope = getattr(config, "rope_parameters", None) or {}
    types = {}
    for settings in [rope, *rope.values()]:
        if isinstance(settings, dict) and "rope_type" in settings:
            types[settings["rope_type"]] = settings
    return types


def _has_position_table(model: nn.Module, outline: Outline) -> bool:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and name not in outline.token_tables:
            return True
    return False


def _first_of(owner: object, attributes: Sequence[str], default: int) -> int:
    """Families have different names for the same number."""
    for attribute in attributes:
        value = getattr(owner, attribute, None)
        if isinstance(value, int) and value > 0:
            return value
    return default

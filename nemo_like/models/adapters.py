"""LoRA's tensors: their names, shapes and initial values.

An adapter adds `scale * B @ A` to a weight. A linear layer's factors have PEFT's names and shapes.
Those of the embedding and of experts are laid out so that ranks can share them out by rows, and
peft_export.py turns them into PEFT's.

Beside the low-rank factors, an adapter holds whole rows of the embedding and the LM head for
`lora.tokens`. A base model's rows for the end of a turn are untrained, and no change to the layers
can tell that token from the other untrained ones.
"""

import math
import zlib
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from nemo_like.config.lora import LoraConfig
from nemo_like.errors import UserError
from nemo_like.models.architecture import Architecture, Shapes
from nemo_like.models.families import MegatronArchitecture
from nemo_like.models.source import ModelSource
from nemo_like.models.structure import TransformersArchitecture

_MEGATRON_MODULES = {
    "attention": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"],
    "mlp": ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"],
}
_STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")  # Those of the experts interface.


@dataclass(frozen=True)
class ExpertStack:
    """One linear layer of all the experts of a layer, which transformers keeps in one tensor.

    Each expert has `rank` rows of both factors: its A, and the transpose of its B.
    """

    layer: int
    inputs: int
    outputs: int
    is_transposed: bool = False  # An expert's matrix is [inputs, outputs].


def factor_names(weight: str) -> tuple[str, str]:
    """The names of the A and the B that a tensor of the base model may have."""
    stem = weight.removesuffix(".weight")
    return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"


def token_rows_name(table: str) -> str:
    """PEFT's name for a table's trained rows. Despite the name, they replace the table's own."""
    return table.removesuffix("weight") + "token_adapter.trainable_tokens_delta"


def trained_tokens(lora: LoraConfig) -> list[int]:
    """The ids in `lora.tokens`, in the order in which their trained rows are stored."""
    return sorted(set(lora.tokens or []))


def token_lr_factor(model: Architecture) -> float:
    """The trained rows' learning rate, as a multiple of the run's.

    Adam moves each element of a row by about the rate, and so its logit by the rate times the
    model's width. Usual rates suit a width of 4,096, and leave a narrow model unable to stop.
    """
    return min(max(4096 / model.hidden, 1.0), 8.0)


def padded_rank(lora: LoraConfig) -> int:
    """The rank that experts' adapters have in memory, as the grouped kernel needs aligned rows."""
    return math.ceil(lora.rank / 8) * 8


def adapter_shapes(model: Architecture, lora: LoraConfig) -> Shapes:
    """Every tensor of the adapters. There are none without LoRA."""
    if not lora.rank:
        return {}
    shapes: Shapes = {}
    matrices = adapted_linears(model, lora) | adapted_tables(model, lora)
    for weight, (rows, columns) in matrices.items():
        lora_a, lora_b = factor_names(weight)
        shapes[lora_a] = (lora.rank, columns)
        shapes[lora_b] = (rows, lora.rank)
    for weight, stack in adapted_stacks(model, lora).items():
        lora_a, lora_b = factor_names(weight)
        shapes[lora_a] = (model.experts * lora.rank, stack.inputs)
        shapes[lora_b] = (model.experts * lora.rank, stack.outputs)
    tokens = trained_tokens(lora)
    if shapes and tokens:
        for table, (_, width) in table_shapes(model).items():
            shapes[token_rows_name(table)] = (len(tokens), width)
    return shapes


def check_targets(model: Architecture, lora: LoraConfig) -> None:
    """`attention` and `mlp` are the default, so one of them may find nothing."""
    if not lora.rank:
        return
    if "experts" in lora.targets and not adapted_stacks(model, lora):
        raise UserError(
            "lora.targets lists experts, and this model has no routed experts that can take an "
            "adapter. Remove experts from the list."
        )
    if "attention" in lora.targets and not adapted_linears(model, lora):
        raise UserError(
            "lora.targets finds no plain linear layer in this model. Set lora.rank=0 to train "
            "all its weights."
        )
    if not adapter_shapes(model, lora):
        raise UserError("lora.targets=[mlp] finds no dense MLP in this model. Add attention.")


def adapted_linears(model: Architecture, lora: LoraConfig) -> Shapes:
    """The weights of the linear layers that get an adapter within the model's layers."""
    targets = [target for target in lora.targets if target in _MEGATRON_MODULES]
    shared = _shared_weights(model)
    weights: Shapes = {}
    for index in range(model.layers):
        layer = model.layer_sizes(index)
        for target in targets:
            modules = _MEGATRON_MODULES[target]
            if isinstance(model, TransformersArchitecture):
                modules = list(model.layer_sizes(index).lora_targets[target])
            for module in modules:
                name = f"{layer.name}.{module}.weight"
                if f"{module}.weight" in layer.shapes and name not in shared:
                    weights[name] = layer.shapes[f"{module}.weight"]
    return weights


def adapted_tables(model: Architecture, lora: LoraConfig) -> Shapes:
    """A tied model has one table, whose one adapter serves both ends, so that it stays tied."""
    names = set()
    if "embedding" in lora.targets:
        names.add(model.embedding)
    if "head" in lora.targets:
        names.add(model.embedding if model.tied else model.head)
    return {name: shape for name, shape in table_shapes(model).items() if name in names}


def adapted_stacks(model: Architecture, lora: LoraConfig) -> dict[str, ExpertStack]:
    """By transformers' names and in its order, whoever's layers run the model."""
    if "experts" not in lora.targets or not model.experts:
        return {}
    if isinstance(model, TransformersArchitecture):
        return _stacks_of_transformers(model)
    assert isinstance(model, MegatronArchitecture)
    stacks = {}
    for index in range(model.layers):
        module = f"model.layers.{index}.mlp.experts"
        stacks[f"{module}.gate_up_proj"] = ExpertStack(index, model.hidden, 2 * model.ffn)
        stacks[f"{module}.down_proj"] = ExpertStack(index, model.ffn, model.hidden)
    return stacks


def _stacks_of_transformers(model: TransformersArchitecture) -> dict[str, ExpertStack]:
    shared = _shared_weights(model)
    stacks = {}
    for index, layer in enumerate(model.layer_structures):
        for name, shape in layer.shapes.items():
            is_stack = layer.is_expert_weight(name) and name.rpartition(".")[2] in _STACK_NAMES
            if not is_stack or f"{layer.name}.{name}" in shared:
                continue
            _, outputs, inputs = shape
            if layer.transposes_experts:
                inputs, outputs = outputs, inputs
            stack = ExpertStack(index, inputs, outputs, layer.transposes_experts)
            stacks[f"{layer.name}.{name}"] = stack
    return stacks


def _shared_weights(model: Architecture) -> set[str]:
    """A weight that several layers share could not be merged with each one's adapter."""
    if not isinstance(model, TransformersArchitecture):
        return set()
    return {*model.aliases, *model.aliases.values()}


def table_shapes(model: Architecture) -> Shapes:
    """The embedding and, unless it is tied, the LM head. They are not always `hidden` wide."""
    if isinstance(model, TransformersArchitecture):
        tables = {model.embedding: model.outer_shapes[model.embedding]}
        tables[model.head] = model.head_shape
    else:
        tables = dict.fromkeys((model.embedding, model.head), (model.vocab, model.hidden))
    if model.tied:
        del tables[model.head]
    return tables


@dataclass(frozen=True)
class InitialAdapters:
    """PEFT's distribution (A uniform, B zero), drawn whole so that the layout does not matter."""

    shapes: Shapes
    seed: int
    given: dict[str, Tensor] = field(default_factory=dict)  # These tensors are not drawn.

    def read(self, name: str, region: tuple[slice, ...] = (slice(None),)) -> Tensor:
        if name in self.given:
            return self.given[name][region].clone()
        return _initial_factor(name, self.shapes[name], self.seed)[region].clone()


@lru_cache(maxsize=1)  # A stack's factor may be read an expert at a time.
def _initial_factor(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    tensor = torch.zeros(shape)
    if name.endswith("lora_A.weight"):
        bound = tensor.size(1) ** -0.5
        tensor.uniform_(-bound, bound, generator=_generator(name, seed))
    return tensor


def _generator(name: str, seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))


def initial_adapters(source: ModelSource, lora: LoraConfig, seed: int) -> InitialAdapters:
    """Adapters that change nothing yet. The trained rows start as the source's own."""
    shapes = adapter_shapes(source.architecture, lora)
    given = {}
    for table in table_shapes(source.architecture):
        name = token_rows_name(table)
        if name in shapes:
            files = source.weights()
            rows = [files.read(table, (slice(token, token + 1),)) for token in trained_tokens(lora)]
            given[name] = torch.cat(rows).float()
    name, _ = factor_names(source.architecture.embedding)
    if name in shapes:  # PEFT draws this one as torch draws an embedding.
        given[name] = torch.randn(shapes[name], generator=_generator(name, seed))
    return InitialAdapters(shapes, seed, given)

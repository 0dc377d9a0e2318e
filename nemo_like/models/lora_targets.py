"""Which linear layers of one of transformers' layers are in the targets `attention` and `mlp`.

Families name their modules as they like, so the layers are found by where they lie. An adapter acts
only when its layer is called, and PEFT must be able to load it, which rules a few of them out.
"""

import inspect
import re
from collections.abc import Sequence
from functools import cache

from torch import nn

from nemo_like.models.tensor_parallel import is_in_expert

_ROUTER_CLASS = re.compile(r"Router|Gating")
_WEIGHT_READ = re.compile(r"self\.([\w.]+)\.weight\b(?!\.(?:dtype|device|shape))")


def read_lora_targets(layer: nn.Module, token_mixers: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Modules go by their names in the layer. `token_mixers` are its attention and its mixers."""
    inside_mixers = tuple(f"{name}." for name in token_mixers)
    attention = []
    others_by_block: dict[str, dict[str, nn.Linear]] = {}
    for name, linear in _adaptable_linears(layer).items():
        if name.startswith(inside_mixers):
            attention.append(name)
        else:
            others_by_block.setdefault(name.rpartition(".")[0], {})[name] = linear

    mlps = {}
    for block_name, linears in others_by_block.items():
        # Beside the experts lie their router and the shared expert's gate.
        has_experts = hasattr(layer.get_submodule(block_name), "experts")
        if not has_experts and _returns_to_its_width(list(linears.values())):
            mlps[block_name] = linears
    if len(mlps) > 1:  # The layer's own linear layers are its MLP only if it has no other.
        mlps.pop("", None)
    mlp: list[str] = []
    for linears in mlps.values():
        mlp += linears
    return {"attention": tuple(attention), "mlp": tuple(mlp)}


def _adaptable_linears(layer: nn.Module) -> dict[str, nn.Linear]:
    linears = {}
    ruled_out: set[nn.Module] = set()
    for name, module in layer.named_modules():  # A module comes before its children.
        if _ROUTER_CLASS.search(type(module).__name__):
            ruled_out.update(module.modules())
        children = dict(module.named_modules())
        module_class: type = type(module)
        for child in _bypassed_children(module_class) & children.keys():
            ruled_out.add(children[child])
        # A subclass computes something else, to which B @ A is not simply added.
        if type(module) is nn.Linear and module not in ruled_out and not is_in_expert(name):
            linears[name] = module
    return linears


@cache
def _bypassed_children(module_class: type) -> frozenset[str]:
    """The children whose weights a module may use without calling them, as Mamba's kernels do."""
    names = set()
    if "Mamba" in module_class.__name__:
        names.add("out_proj")  # PEFT refuses it, also where the mixer does call it.
    for name, method in inspect.getmembers(module_class, inspect.isfunction):
        is_of_a_model = method.__module__.startswith("transformers.models.")
        if is_of_a_model and "init" not in name.split("_"):
            names.update(_WEIGHT_READ.findall(inspect.getsource(method)))
    return frozenset(names)


def _returns_to_its_width(linears: Sequence[nn.Linear]) -> bool:
    """As in an MLP, one takes what another gives, or half of that if a gate is fused into it."""
    for up in linears:
        for down in linears:
            follows = up.out_features in (down.in_features, 2 * down.in_features)
            if up is not down and follows and down.out_features == up.in_features:
                return True
    return False

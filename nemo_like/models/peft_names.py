"""What PEFT calls the modules that we adapt.

We train the text model alone, but an adapter is loaded onto the source's whole model, where those
modules may have longer names, and a vision tower may have others that end alike. PEFT finds its
targets by the ends of their names.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings

from nemo_like.models.skeleton import build_skeleton
from nemo_like.models.stored_names import text_prefixes, whole_model


class PeftNames:
    """Its methods take the skeleton's names."""

    def __init__(self, config: PreTrainedConfig) -> None:
        skeleton = build_skeleton(config)
        model = whole_model(config, skeleton) or skeleton
        self._skeleton_prefix, self._model_prefix = text_prefixes(model, skeleton)
        self._ending_counts = _count_endings(name for name, _ in model.named_modules())
        transforms = get_model_conversion_mapping(model)
        self._renamings = [item for item in transforms if isinstance(item, WeightRenaming)]
        auto_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        self._auto_class_is_text_only = auto_class is type(skeleton)

    def rename(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors under the names of each class as which the source may be loaded.

        AutoModelForCausalLM loads some models, such as Qwen3.5, without their towers. PEFT does
        not translate between the two classes, and only warns when it finds none of its tensors.
        """
        renamed = {}
        for name, tensor in tensors.items():
            whole_name = self._in_whole_model(name)
            renamed[self._before_renaming(whole_name)] = tensor
            if self._auto_class_is_text_only and name != whole_name:
                renamed[name] = tensor.clone()  # safetensors refuses tensors that share memory.
        return renamed

    def _in_whole_model(self, name: str) -> str:
        if not name.startswith(self._skeleton_prefix):
            return name  # The LM head lies beside the text model in both.
        return self._model_prefix + name.removeprefix(self._skeleton_prefix)

    def endings(self, modules: Sequence[str], min_parts: int = 1) -> list[str]:
        """For each module, the shortest end of its name that no module outside these has."""
        names = [self._in_whole_model(module) for module in modules]
        own_counts = _count_endings(names)
        shortest = []
        for name in names:
            for ending in _endings(name)[min_parts - 1 :]:
                if own_counts[ending] == self._ending_counts[ending]:
                    break
            shortest.append(ending)
        return shortest

    def _before_renaming(self, name: str) -> str:
        """PEFT renames as transformers does for a checkpoint, which spoils a few right names."""
        if ".lora_" not in name or apply_renamings(name, self._renamings) == name:
            return name
        reverse: list[Any] = [renaming.reverse_transform() for renaming in self._renamings[::-1]]
        return apply_renamings(name, reverse)


def _endings(name: str) -> list[str]:
    """For a.b.c, these are c, b.c and a.b.c."""
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def _count_endings(names: Iterable[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for name in names:
        counts.update(_endings(name))
    return counts

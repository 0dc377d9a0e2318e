"""Which of the text model's tensors a name in the files belongs to, by transformers' own rules.

transformers renames a checkpoint's tensors as it loads them, and converts some, as when it stacks
the experts. A checkpoint with a vision tower follows the rules of the whole model, so its names go
through those, and then from the whole model's text part to the skeleton.
"""

import copy
import re
from dataclasses import dataclass

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from nemo_like.errors import UserError

_MTP_NAME = re.compile(r"(^|\.)mtp[._]")
_LAYER_INDEX = re.compile(r"\blayers\.(\d+)\.")


@dataclass(frozen=True)
class Destination:
    """Where transformers would load a stored tensor. If into several tensors, this is the first."""

    name: str | None  # The skeleton's. It is None outside the text model.
    converter: WeightConverter | None = None
    pattern: str = ""  # Which of the converter's source patterns the stored name has.


class _LoadingRules:
    """How one of transformers' classes loads a checkpoint."""

    def __init__(self, model: PreTrainedModel, skeleton: PreTrainedModel) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [item for item in transforms if isinstance(item, WeightRenaming)]
        self._converters = [item for item in transforms if isinstance(item, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._tensors = model.state_dict()
        self._skeleton_names = _skeleton_names(model, skeleton)
        self._ignored = list(model._keys_to_ignore_on_load_unexpected or [])
        if any(name.endswith("position_ids") for name, _ in model.named_buffers()):
            self._ignored.append(r"(^|\.)position_ids$")  # Older versions stored this buffer.

    def destination(self, stored_name: str) -> Destination | None:
        name, pattern = self._rename(stored_name)
        if name not in self._tensors and stored_name in self._tensors:
            name, pattern = stored_name, None
        if name not in self._tensors:
            return None
        for converter in self._converters:
            if pattern in converter.source_patterns:
                return Destination(self._skeleton_names.get(name), converter, pattern)
        return Destination(self._skeleton_names.get(name))

    def ignores(self, stored_name: str) -> bool:
        name, _ = self._rename(stored_name)
        return any(re.search(pattern, name) for pattern in self._ignored)

    def _rename(self, stored_name: str) -> tuple[str, str | None]:
        return rename_source_key(
            stored_name, self._renamings, self._converters, self._prefix, self._tensors
        )


class StoredNames:
    """`config` is the whole config, of which `skeleton` is the text model."""

    def __init__(self, config: PreTrainedConfig, skeleton: PreTrainedModel) -> None:
        self._text_config = skeleton.config
        self._rules = [_LoadingRules(skeleton, skeleton)]
        if whole := whole_model(config, skeleton):
            self._rules.insert(0, _LoadingRules(whole, skeleton))

    def destination(self, stored_name: str) -> Destination | None:
        """None for a stray tensor. Some rules have a memory, so ask in transformers' order."""
        for rules in self._rules:
            if destination := rules.destination(stored_name):
                return destination
        is_ignored = any(rules.ignores(stored_name) for rules in self._rules)
        if is_ignored or self._predicts_further_tokens(stored_name):
            return Destination(None)
        return None

    def _predicts_further_tokens(self, stored_name: str) -> bool:
        """Multi-token prediction has a prefix of its own, or layers after the model's last.

        transformers ignores those layers only at the depths of the released models.
        """
        if _MTP_NAME.search(stored_name):
            return True
        extra_layers = getattr(self._text_config, "num_nextn_predict_layers", None)
        layer = _LAYER_INDEX.search(stored_name)
        if not (extra_layers and layer):
            return False
        return 0 <= int(layer[1]) - self._text_config.num_hidden_layers < extra_layers


def whole_model(config: PreTrainedConfig, skeleton: PreTrainedModel) -> PreTrainedModel | None:
    """The model with its towers, on the meta device, if it has any and transformers has a class."""
    if type(config) is type(skeleton.config):
        return None
    classes = [getattr(transformers, name, None) for name in config.architectures or []]
    classes.append(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None))
    classes.append(transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None))
    for model_class in classes:
        if model_class is None or model_class.config_class is not type(config):
            continue
        try:
            with torch.device("meta"):
                return model_class(copy.deepcopy(config))
        except Exception as error:  # Such as an ImportError, for a tower from another library.
            raise UserError(
                f"model.name: transformers cannot build {model_class.__name__}, so the names of "
                f"its weights are unknown: {str(error).strip()}"
            ) from None
    return None


def _skeleton_names(model: PreTrainedModel, skeleton: PreTrainedModel) -> dict[str, str]:
    """The skeleton's name for each tensor in the text part of `model`."""
    skeleton_prefix, model_prefix = text_prefixes(model, skeleton)
    names = {}
    for name in skeleton.state_dict():
        if name.startswith(skeleton_prefix):
            names[model_prefix + name.removeprefix(skeleton_prefix)] = name
        else:
            names[name] = name  # The LM head lies beside the text model in both.
    return names


def text_prefixes(model: PreTrainedModel, skeleton: PreTrainedModel) -> tuple[str, str]:
    """Where the outermost module that both have lies in the skeleton, and in the model."""
    for skeleton_path, wanted in skeleton.named_modules():
        if not isinstance(wanted, PreTrainedModel):
            continue
        for model_path, module in model.named_modules():
            if type(module) is type(wanted):
                return f"{skeleton_path}.".lstrip("."), f"{model_path}.".lstrip(".")
    return "", ""

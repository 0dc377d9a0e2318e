"""Loading the model that `task=verify` compares with, by transformers' own loader.

Our reading of the files is one of the things being checked, so none of it is used here. The result
is the text model alone, dequantised, whose tensors have the names of the skeleton's.
"""

import copy
import re

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from nemo_like.errors import UserError
from nemo_like.models.skeleton import build_skeleton, one_line, text_config
from nemo_like.models.source import ModelSource
from nemo_like.models.stored_names import text_prefixes, whole_model

# torch's fused attention has neither, and transformers then computes without them.
_NEEDS_EAGER_ATTENTION = re.compile(r"att(n|ention)_logits?_soft_?cap|^sinks$")


def load_plain_model(source: ModelSource, dtype: torch.dtype) -> PreTrainedModel:
    config = _dequantising(source.hf_config)
    skeleton = build_skeleton(source.hf_config, dtype)
    with_towers = None if _is_saved_alone(config, skeleton) else whole_model(config, skeleton)
    model_class = AutoModelForCausalLM if with_towers is None else type(with_towers)
    try:
        model = model_class.from_pretrained(
            source.folder,
            config=config,
            dtype=dtype,
            attn_implementation=_attention_implementation(skeleton),
            experts_implementation="eager",
        )
    except Exception as error:  # transformers' loader has no common error class.
        raise UserError(
            f"model.name={source.name}: transformers cannot load it, so there is nothing to "
            f"compare with ({one_line(error)}). verify.shrink=true needs no weights."
        ) from None
    return model if with_towers is None else _text_part(model, skeleton)


def _is_saved_alone(config: PreTrainedConfig, skeleton: PreTrainedModel) -> bool:
    """Some text models keep the whole config when saved. The whole model would load no weights."""
    return text_config(config) is config and config.architectures == [type(skeleton).__name__]


def _dequantising(config: PreTrainedConfig) -> PreTrainedConfig:
    """On a machine with a GPU, transformers would otherwise keep the weights quantised."""
    config = copy.deepcopy(config)
    for part in (config, text_config(config)):
        if settings := getattr(part, "quantization_config", None):
            settings["dequantize"] = True
    return config


def _attention_implementation(skeleton: PreTrainedModel) -> str | None:
    """None is transformers' default, which needs far less memory for a long sample."""
    names = [name for name, value in vars(skeleton.config).items() if value]
    for name, _ in skeleton.named_parameters():
        names.append(name.rpartition(".")[2])
    return "eager" if any(map(_NEEDS_EAGER_ATTENTION.search, names)) else None


def _text_part(model: PreTrainedModel, skeleton: PreTrainedModel) -> PreTrainedModel:
    """The skeleton takes over the loaded modules, and the towers are left behind."""
    skeleton_prefix, model_prefix = text_prefixes(model, skeleton)
    text_part = model.get_submodule(model_prefix.rstrip("."))
    if not skeleton_prefix:
        assert isinstance(text_part, PreTrainedModel)
        return text_part
    skeleton.set_submodule(skeleton_prefix.rstrip("."), text_part)
    skeleton.set_output_embeddings(model.get_output_embeddings())
    return skeleton

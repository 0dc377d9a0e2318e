"""A model with random weights, in which any tensor that is misplaced or left out shows.

transformers' own initial weights would hide such faults: its norms are all alike, its biases and
some gates are zero, and its matrices are so small that a layer hardly changes its input.
"""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from nemo_like.models.shrink.config import shrunk_config
from nemo_like.models.skeleton import one_thread, text_config
from nemo_like.models.source import ModelSource

_SPREAD = 0.2  # Of everything but matrices.
_MATRIX_GAIN = 0.7
# The logarithm of the rate at which a recurrent state fades. It then lasts for several tokens.
_LOG_DECAY_RATE = -2.0
_CALM_DEPTH = 8


def random_model(
    config: PreTrainedConfig, seed: int, auto_class: Any = AutoModelForCausalLM
) -> PreTrainedModel:
    """Plain eager transformers in fp32 on the CPU, in eval mode. It is the same on every rank."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        model = auto_class.from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
        )
        for name, tensor in model.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.nn.Parameter) or _is_learned_buffer(tensor):
                _randomise(name, tensor.detach())
        _calm_deep_layers(model.state_dict())
    return model.eval()


def _is_learned_buffer(buffer: torch.Tensor) -> bool:
    """Such as a router's bias. It starts out uniform, unlike a table that a formula has filled."""
    return buffer.is_floating_point() and len(buffer.unique()) == 1


def _randomise(name: str, tensor: torch.Tensor) -> None:
    """A tensor that transformers starts at one is a scale, and stays near one."""
    if name.endswith("A_log"):
        tensor.normal_(_LOG_DECAY_RATE, _SPREAD)
    elif bool((tensor == 1).all()):
        tensor.normal_(1.0, _SPREAD)
    elif tensor.dim() < 2:
        tensor.normal_(0.0, _SPREAD)
    else:
        tensor.normal_(0.0, _MATRIX_GAIN * tensor.shape[-1] ** -0.5)


def _calm_deep_layers(tensors: dict[str, torch.Tensor]) -> None:
    """Many random layers are chaotic, and would blow fp32's rounding up to the size of a fault.

    So the deeper the model, the less each layer adds, and the less sharp its attention is.
    """
    layer_of = {}
    for name in tensors:
        if index := re.search(r"\.(\d+)\.", name):
            layer_of[name] = int(index[1])
    depth = max(layer_of.values(), default=0) + 1
    if depth <= _CALM_DEPTH:
        return
    for name in layer_of:
        tensor = tensors[name]
        if tensor.is_floating_point() and (tensor.dim() > 1 or name.endswith("q_norm.weight")):
            tensor *= (_CALM_DEPTH / depth) ** 0.5


def write_random_model(config: PreTrainedConfig, folder: Path, seed: int = 0) -> None:
    """Write `random_model(config, seed)` as transformers saves it."""
    with one_thread():
        model = random_model(config, seed)
        vars(model)["should_save_on_this_rank"] = lambda *_: True  # By itself, only rank 0 would.
        model.save_pretrained(folder)
    if type(model.config) is not type(config):  # Some text models load only by the whole config.
        whole_config = copy.deepcopy(config)
        whole_config.architectures = [type(model).__name__]
        whole_config.save_pretrained(folder)


def write_shrunk(source: ModelSource, layers: int, tp: int, folder: Path, seed: int = 0) -> None:
    """Write the small copy of the source's text model."""
    write_random_model(shrunk_config(text_config(source.hf_config), layers, tp), folder, seed)

"""A small random model with the same kind of layers and head counts as the user's.

`task=verify` checks a parallel layout on it, because the real model may not fit on a laptop.
"""

from pathlib import Path

from transformers import AutoConfig

from nemo_like.models.families import read_architecture
from nemo_like.models.files import CONFIG, read_json, write_json
from nemo_like.models.source import ModelSource
from nemo_like.models.tiny import write_random_weights

VOCAB = 509  # A prime, so that every TP size pads it.


def write_shrunk(source: ModelSource, layers: int, tp: int, folder: Path) -> None:
    config = read_json(source.folder / CONFIG)
    for key in ("layer_types", "per_layer_config", "bos_token_id", "pad_token_id", "auto_map"):
        config.pop(key, None)
    config.update(
        num_hidden_layers=layers,
        hidden_size=4 * source.architecture.heads,
        head_dim=16,
        intermediate_size=16 * tp,
        vocab_size=VOCAB,
        eos_token_id=0,
        sliding_window=None,  # No layer of the source uses it.
    )
    if source.architecture.experts:
        config["moe_intermediate_size"] = 16
    write_json(folder / CONFIG, config)
    write_random_weights(
        read_architecture(AutoConfig.from_pretrained(folder)).tensor_shapes(), folder
    )

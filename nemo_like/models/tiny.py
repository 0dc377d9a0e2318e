"""`model=tiny`: a random Llama with a byte tokenizer, made on the spot.

It lets a user try a layout or a data file in seconds, without a download.
"""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from nemo_like.errors import UserError
from nemo_like.models.families import read_architecture
from nemo_like.models.files import WEIGHTS
from nemo_like.storage import build_once

_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """One token a byte, then the two ChatML markers."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=_CHAT_TEMPLATE,
    )


def write_random_weights(shapes: dict[str, tuple[int, ...]], folder: Path) -> None:
    """Norms and biases are random too, so that a misplaced one changes the result."""
    rng = np.random.default_rng(0)
    tensors = {}
    for name, shape in shapes.items():
        spread = shape[1] ** -0.5 / 2 if len(shape) == 2 else 0.1
        centre = 1.0 if name.endswith("norm.weight") else 0.0
        tensors[name] = rng.normal(centre, spread, shape).astype(np.float32)
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})


def tiny_model(cache_dir: Path) -> Path:
    """The model's folder, which is written on first use."""
    folder = cache_dir / "tiny-model-1"
    try:
        build_once(folder, _write_tiny_model)
    except Exception as error:  # tokenizers and safetensors report a full disk in their own ways.
        raise UserError(
            f"model=tiny cannot be written to {cache_dir} ({error}). Make room there, or set "
            "cache_dir to a folder that can be written."
        ) from None
    return folder


def _write_tiny_model(folder: Path) -> None:
    tokenizer = byte_tokenizer()
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=4,
        max_position_embeddings=32768,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        dtype="float32",
    )
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_random_weights(read_architecture(config).tensor_shapes(), folder)

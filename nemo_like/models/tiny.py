"""`model=tiny`: a random Llama with a byte tokenizer, made on the spot for trying layouts."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from nemo_like.models.families import describe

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
    """Norms and biases are disturbed too, so that a misplaced one changes the result."""
    rng = np.random.default_rng(0)
    tensors = {}
    for name, shape in shapes.items():
        spread = shape[1] ** -0.5 / 2 if len(shape) == 2 else 0.1
        centre = 1.0 if name.endswith("norm.weight") else 0.0
        tensors[name] = rng.normal(centre, spread, shape).astype(np.float32)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def tiny_model(cache_dir: Path) -> Path:
    folder = cache_dir / "tiny-model-1"
    if folder.exists():
        return folder
    cache_dir.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=cache_dir))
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
    config.save_pretrained(draft)
    tokenizer.save_pretrained(draft)
    write_random_weights(describe(config).tensor_shapes(), draft)
    try:
        draft.rename(folder)
    except OSError:  # Another rank wrote the same model first.
        shutil.rmtree(draft)
    return folder

"""Models in the shapes of released ones, with random weights, for a host that cannot download."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from nemo_like.models.families import read_architecture
from nemo_like.models.tiny import byte_tokenizer

QWEN3_0_6B = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
LLAMA3_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
SMOLLM2_135M = LLAMA3_8B | {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
# Laid over any shape in a rehearsal.
TINY = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_TENSORS_IN_A_FILE = 9


def write_model(shape: dict[str, Any], folder: Path) -> Path:
    """In bf16, with a tokenizer that makes one token of each byte."""
    tokenizer = byte_tokenizer()
    config = AutoConfig.for_model(
        **shape, bos_token_id=None, eos_token_id=tokenizer.eos_token_id, dtype="bfloat16"
    )
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    tensors = list(read_architecture(config).tensor_shapes().items())
    files = {}
    for start in range(0, len(tensors), _TENSORS_IN_A_FILE):
        files[f"model-{start:05}.safetensors"] = dict(tensors[start : start + _TENSORS_IN_A_FILE])
    # One generator uses one core, which would take minutes over 8 billion weights.
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        list(pool.map(partial(_write_file, folder), files, files.values(), range(len(files))))
    weight_map = {name: file for file, shapes in files.items() for name in shapes}
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def _write_file(folder: Path, file: str, shapes: dict[str, tuple[int, ...]], seed: int) -> None:
    """Constants would be quicker to write, but a GPU multiplies them faster than real weights."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in shapes.items():
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        tensors[name] = torch.empty(shape).normal_(mean, 0.02, generator=generator).bfloat16()
    save_file(tensors, folder / file, metadata={"format": "pt"})

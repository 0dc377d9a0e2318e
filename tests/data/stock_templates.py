"""trl's chat templates, each with a byte tokenizer that has the template's tokens."""

import re
from dataclasses import replace
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from tokenizers.processors import TemplateProcessing

from nemo_like.models.tiny import byte_tokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
DEEPSEEK_END = "<\uff5cend▁of▁sentence\uff5c>"
_TOKEN = re.compile(
    r"<[|\uff5c][\w▁\"]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>"
    r"|</?(?:think|tool_call|tool_response|user|assistant|system)>"
)
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]  # Phi builds these from parts.

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "lookup",
            "description": "Find a key.",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "The key."}},
            },
        },
    }
]


def stock(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def model_with(template, tiny, folder, *, special=True):
    """Its tokenizer adds a BOS of its own accord, as Llama's does."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokens = sorted({*_TOKEN.findall(str(template)), *_ROLES})
    tokenizer.add_tokens(tokens, special_tokens=special)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    architecture = replace(tiny.architecture, vocab=len(tokenizer))
    return replace(tiny, folder=folder, architecture=architecture)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(*values, content="", **more):
    calls = []
    for number, value in enumerate(values):
        function = {"name": "lookup", "arguments": {"key": value}}
        calls.append({"id": f"abc123xy{number}", "type": "function", "function": function})
    return assistant(content, tool_calls=calls, **more)


def result(content, number=0):
    return {"role": "tool", "content": content, "tool_call_id": f"abc123xy{number}"}


def trained_turns(sample):
    """Each run of targets, as the ids before it and its own ids."""
    ids, start = sample.input_ids.tolist(), 0
    for is_target, run in groupby(sample.labels.tolist(), lambda label: label >= 0):
        end = start + len(list(run))
        if is_target:
            yield ids[:start], ids[start:end]
        start = end

"""How much longer 64 episodes take for each turn if their tool sleeps for a second.

The model is tiny, so that decoding hides nothing, and its every turn is one call.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from harness import HERE, run_ours
from transformers import LlamaConfig, LlamaForCausalLM

from nemo_like.models.tiny import byte_tokenizer

CALL = '<tool_call>{"name": "wait", "arguments": {}}</tool_call>'
PROMPTS, GROUP, CALLS, STEPS = 8, 8, 4, 3


def write_calling_model(folder):
    """Its layers add nothing, so each token follows from the one before it alone."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([CALL])
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        num_attention_heads=4,
        eos_token_id=tokenizer.eos_token_id,
        **sizes,
    )
    model = LlamaForCausalLM(config)
    call = tokenizer.convert_tokens_to_ids(CALL)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight[:, 0] = 1
        model.model.embed_tokens.weight[call, 0] = -1
        model.lm_head.weight[call, 0] = 10
        model.lm_head.weight[tokenizer.eos_token_id, 0] = -10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def seconds_by_step(model, wait_s, overrides):
    os.environ["TOOL_WAIT_S"] = str(wait_s)
    rows = [{"question": f"Wait {number}.", "answer": "0"} for number in range(PROMPTS * STEPS)]
    settings = [
        *("algorithm=grpo", f"trainer.batch_size={PROMPTS}", f"algorithm.group_size={GROUP}"),
        f"algorithm.tools=[{HERE / 'waiting_tool.py'}:wait]",
        f"algorithm.max_turns={CALLS + 1}",
    ]
    steps = run_ours(rows, [*settings, *overrides], model)
    for row in steps:
        assert (row["tools/calls"], row["tools/failures"]) == (PROMPTS * GROUP * CALLS, 0)
    return [row["time/generate_s"] for row in steps]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", nargs="+", default=[], help="further overrides")
    overrides = parser.parse_args().set
    with tempfile.TemporaryDirectory() as folder:
        model = write_calling_model(Path(folder))
        instant, sleeping = (seconds_by_step(model, wait_s, overrides) for wait_s in (0, 1))
    print(f"{PROMPTS * GROUP} episodes of {CALLS} calls. Step 1 also starts the processes.")
    for step, (without, with_sleep) in enumerate(zip(instant, sleeping, strict=True), 1):
        more = (with_sleep - without) / CALLS
        print(
            f"step {step}: {without:.2f} s, and {with_sleep:.2f} s asleep: {more:.2f} s a turn more"
        )


if __name__ == "__main__":
    main()

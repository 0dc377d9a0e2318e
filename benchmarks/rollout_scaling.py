"""What a rank spends on a rollout as DP grows, while its own share stays the same.

It runs real GRPO jobs on a model so small that the rollout is nearly all that ranks exchange.
docs/speed.md gives the method. It reads Linux's socket counters.
"""

import argparse
import json
import os
import random
import socket
import stat
import struct
import tempfile
import tracemalloc
from contextlib import suppress
from pathlib import Path

from transformers import AutoModelForCausalLM, LlamaConfig

import nemo_like
from nemo_like.algorithms.grpo.algorithm import Grpo
from nemo_like.collectives import from_all_ranks

HERE = Path(__file__).parent
VOCAB, GROUP, PROMPT_TOKENS = 64, 8, 100
BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received, in Linux's struct tcp_info.


def bytes_received():
    """By all of this process's TCP connections, which are those to the other ranks."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # It has been closed, or is another kind of socket.
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                total += BYTES_RECEIVED.unpack_from(info)[0]
    return total


class MeasuredGrpo(Grpo):
    """GRPO that logs the busiest rank's traffic and memory, from sampling to the update."""

    def collect(self, rows, step, models):
        if step > 1:  # The first step imports modules and fills caches.
            tracemalloc.start()
        self.received_before = bytes_received()
        return super().collect(rows, step, models)

    def update(self, groups, models, trainer):
        # Equal groups would be trained where they were sampled. Shifting them by one is the worst
        # case, in which every token has to move.
        metrics = super().update([*groups[1:], groups[0]], models, trainer)
        received = bytes_received() - self.received_before
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        metrics["received_bytes"] = max(from_all_ranks(received))
        metrics["traced_bytes"] = max(from_all_ranks(peak))
        return metrics


def write_model(folder):
    """It has no end token, so every completion is as long as allowed."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = LlamaConfig(
        vocab_size=VOCAB, max_position_embeddings=2**15, eos_token_id=None, **sizes, **heads
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def measure(folder, dp, prompts_per_rank, new_tokens):
    rng = random.Random(0)
    data = folder / "prompts.jsonl"
    with data.open("w") as file:
        for _ in range(2 * dp * prompts_per_rank):
            print(json.dumps({"input_ids": rng.choices(range(VOCAB), k=PROMPT_TOKENS)}), file=file)
    result = nemo_like.run(
        f"algorithm={__file__}:MeasuredGrpo",
        f"algorithm.rewards=['{HERE / 'rewards.py'}:dense']",
        f"algorithm.group_size={GROUP}",
        f"algorithm.max_new_tokens={new_tokens}",
        f"model.name={folder / 'model'}",
        f"data.train={data}",
        f"trainer.batch_size={dp * prompts_per_rank}",
        f"parallel.dp={dp}",
        f"packing.max_tokens={PROMPT_TOKENS + GROUP * new_tokens}",
        f"run_dir={folder / f'dp{dp}'}",
        "device=cpu",
        "precision=fp32",
        "logger=none",
    )
    return result.metrics[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dp", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--prompts", type=int, default=8, help="for each rank")
    parser.add_argument("--new-tokens", type=int, default=1000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_model(Path(name, "model"))
        steps = {dp: measure(Path(name), dp, args.prompts, args.new_tokens) for dp in args.dp}
    print("\nDP  tokens a rank  received, MB  Python and numpy peak, MB  process peak, GB")
    for dp, step in steps.items():
        print(
            f"{dp:2}  {step['train/tokens'] // dp:13,}  {step['received_bytes'] / 1e6:12.2f}  "
            f"{step['traced_bytes'] / 1e6:25.2f}  {step['memory/peak_gb']:16.3f}"
        )


if __name__ == "__main__":
    main()

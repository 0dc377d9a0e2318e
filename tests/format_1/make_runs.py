"""Writes runs.tar.xz: small runs that the release of format 1 stopped half-way.

Usage: python tests/format_1/make_runs.py CHECKOUT_OF_4245baa

Beside each run, NAME.jsonl holds the metrics of the same run, unbroken, in that release.
"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

COMMON = ["model.name=model", "precision=fp32", "logger=none", "trainer.batch_size=3"]
RUNS = {
    "sft": ["data.train=long_chats.jsonl"],
    "retokenised": ["data.train=turns.jsonl", "optim.lr=1e-3", r'data.prompt_suffix="\nGo."'],
    "lora": ["lora.rank=2", "trainer.max_steps=3"],
    "grpo": [
        "algorithm=dapo",
        "algorithm.rewards=[reward.py:mean_id]",
        "algorithm.max_new_tokens=6",
        "algorithm.group_size=3",
        "data.train=questions.jsonl",
    ],
}
# As Qwen3's does, it drops the reasoning of the earlier replies.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)


def two_turns(number):
    messages = []
    for turn in "ab":
        messages.append({"role": "user", "content": f"{turn}{number}?"})
        messages.append({"role": "assistant", "content": "x" * number, "reasoning_content": "hm"})
    return {"messages": messages}


def write_inputs(folder):
    from nemo_like.models.tiny import byte_tokenizer
    from tests import harness, reference

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 4}
    limits = {"vocab_size": 258, "eos_token_id": 257, "max_position_embeddings": 8192}
    reference.make_model(folder / "model", **sizes, **limits)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "model")
    questions = [{"question": f"{number}?", "answer": "y" * number} for number in range(1, 10)]
    harness.write_jsonl(folder / "questions.jsonl", questions)
    long_chat = {"question": "Go on.", "answer": "z" * 3000}
    harness.write_jsonl(folder / "long_chats.jsonl", [*questions[:8], long_chat])
    harness.write_jsonl(folder / "turns.jsonl", [*questions[:4], *map(two_turns, range(1, 6))])
    (folder / "reward.py").write_text(
        "def mean_id(completion_ids, **_):\n"
        "    return [sum(ids) / len(ids) / 100 for ids in completion_ids]\n"
    )


def main(checkout):
    sys.path.insert(0, checkout)
    from tests import harness

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder)
        for run, overrides in RUNS.items():
            overrides = [*COMMON, *overrides, f"run_dir={run}"]
            harness.start(folder, *overrides).finish()
            shutil.move(folder / run / "metrics.jsonl", folder / f"{run}.jsonl")
            shutil.rmtree(folder / run)
            cache = ["cache_dir=cache"] if run == "retokenised" else []
            harness.start(folder, *overrides, *cache, "trainer.stop_after=1").finish()
        shutil.rmtree(folder / "__pycache__", ignore_errors=True)
        with tarfile.open(Path(__file__).with_name("runs.tar.xz"), "w:xz") as archive:
            archive.add(folder, ".")


if __name__ == "__main__":
    main(sys.argv[1])

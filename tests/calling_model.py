"""A random model that often calls tools, because some of its tokens each spell a whole call."""

import json
from collections import defaultdict

import torch

from nemo_like.models.tiny import byte_tokenizer
from tests import reference, tools
from tests.harness import read_jsonl, write_jsonl

CALLS = [
    *({"name": "add", "arguments": {"a": number, "b": 1}} for number in range(4)),
    *[{"name": "chatter", "arguments": {}}] * 2,
    {"name": "add", "arguments": {"c": 1}},
    {"name": "absent", "arguments": {}},
]
STOPS = 40  # And 64 calls, among 362 tokens.


def tagged(call, padding=0):
    return f"<tool_call>{json.dumps(call)}{' ' * padding}</tool_call>"


def make(folder, calls=CALLS, **changes):
    tokenizer = byte_tokenizer()
    stops = [f"<|end{number}|>" for number in range(STOPS)]
    tokenizer.add_tokens(stops, special_tokens=True)
    tokenizer.add_tokens([tagged(calls[n % len(calls)], padding=n) for n in range(64)])
    eos = tokenizer.convert_tokens_to_ids(["<|im_end|>", *stops])
    reference.make_model(folder, vocab_size=len(tokenizer), eos_token_id=eos, **changes)
    tokenizer.save_pretrained(folder)
    return folder


def overrides(model, folder):
    """For three steps of two prompts."""
    rows = [{"question": "Sum " + "x" * row, "row": row} for row in range(6)]
    return [
        "algorithm=grpo",
        f"model.name={model}",
        f"data.train={write_jsonl(folder / 'prompts.jsonl', rows)}",
        f"algorithm.rewards=[{tools.__file__}:recorded]",
        "algorithm.average=token",
        "algorithm.group_size=4",
        "algorithm.max_new_tokens=110",
        "algorithm.max_tool_tokens=16",
        "algorithm.max_turns=3",
        "packing.max_tokens=320",
        "trainer.batch_size=2",
        "logger.rollouts_every=1",
    ]


def recorded_steps(folder):
    """For each step, each row's episodes."""
    steps = defaultdict(lambda: defaultdict(list))
    for path in folder.glob("episodes-*.jsonl"):
        for episode in read_jsonl(path):
            steps[episode["step"]][episode["row"]].append(episode)
    return [dict(sorted(steps[step].items())) for step in sorted(steps)]


def as_row(tokenizer, episode):
    """Its ids and labels. What is not sampled must be the ChatML of its tool messages, as text."""

    def chatml(*messages):
        ids = []
        for role, text in messages:
            ids += tokenizer.encode(f"<|im_start|>{role}\n")
            ids += tokenizer.encode(text, split_special_tokens=True)
            ids += tokenizer.encode("<|im_end|>\n")
        return ids + tokenizer.encode("<|im_start|>assistant\n")

    stops = {tokenizer.eos_token_id, *range(258, 258 + STOPS)}
    prompt = chatml(*((one["role"], one["content"]) for one in episode["prompt"]))
    replies = []  # After each turn.
    for message in episode["messages"]:
        if message["role"] == "assistant":
            replies.append([])
        else:
            replies[-1].append(("tool", message["content"]))
    labels, rest = [-100] * len(prompt), episode["ids"]
    for messages in replies[:-1]:
        end = next(index for index, token in enumerate(rest) if token in stops) + 1
        given = tokenizer.encode("\n") + chatml(*messages)
        assert rest[end : end + len(given)] == given
        labels += rest[:end] + [-100] * len(given)
        rest = rest[end + len(given) :]
    assert rest and not stops & set(rest[:-1]) and not replies[-1]
    return {"input_ids": prompt + episode["ids"], "labels": labels + rest}


def plain_loss(tokenizer, model, groups):
    """GRPO on the sampler's own policy."""
    losses = []
    for group in groups.values():
        scores = torch.tensor([tools.mean_id(one["ids"]) + one["total"] / 10 for one in group])
        advantages = (scores - scores.mean()) / (scores.std() + 1e-4)
        for episode, advantage in zip(group, advantages, strict=True):
            logprobs = reference.logprobs(model, as_row(tokenizer, episode))
            losses.append(-advantage * (logprobs - logprobs.detach()).exp())
    return torch.cat(losses).mean()

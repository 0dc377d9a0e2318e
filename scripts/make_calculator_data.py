"""Write the rows of the calculator recipe. No pair of numbers comes twice, in either order."""

import json
import random
import runpy
from pathlib import Path
from typing import Any

from transformers.utils import get_json_schema

FOLDER = Path(__file__).parent.parent / "nemo_like/data/bundled"
CHATS, TRAINING_ROWS, VALIDATION_ROWS = 96, 400, 100

Row = dict[str, Any]


def chat(a: int, b: int, calls: bool, schema: Row) -> Row:
    messages: list[Row] = [{"role": "user", "content": f"What is {a} * {b}?"}]
    if calls:
        function = {"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}
        call = {"type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": str(a * b)})
    messages.append({"role": "assistant", "content": f"It is {a * b}."})
    return {"messages": messages, "tools": [schema]}


def files() -> dict[str, list[Row]]:
    rng = random.Random(16)
    distinct: dict[frozenset[int], tuple[int, int]] = {}
    while len(distinct) < CHATS + TRAINING_ROWS + VALIDATION_ROWS:
        pair = rng.randint(100, 999), rng.randint(100, 999)
        distinct.setdefault(frozenset(pair), pair)
    pairs = list(distinct.values())
    schema = get_json_schema(runpy.run_path(str(FOLDER / "calculator.py"))["calculator"])
    chats = [chat(*pairs[index], index % 3 == 0, schema) for index in range(CHATS)]
    rows = [{"question": f"What is {a} * {b}?", "answer": str(a * b)} for a, b in pairs[CHATS:]]
    return {
        "calculator_chats.jsonl": chats,
        "products_train.jsonl": rows[:TRAINING_ROWS],
        "products_validation.jsonl": rows[TRAINING_ROWS:],
    }


if __name__ == "__main__":
    for name, rows in files().items():
        (FOLDER / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

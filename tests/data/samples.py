"""Rows that several test files use."""

import json

ROWS = [
    {"question": 'Café, "crème"?', "answer": "Oui;\n\nbien\u2028sûr"},
    {"question": "NA", "answer": "007"},
    {"question": "null", "answer": " None"},
]
USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def numbered(count, word="q"):
    return [{"prompt": f"{word}{number}", "completion": "a"} for number in range(count)]

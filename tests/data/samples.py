"""Rows that several test files use."""

import csv
import io
import json

ROWS = [
    {"question": 'Café, "crème"?', "answer": "Oui;\n\nbien\u2028sûr"},
    {"question": "NA", "answer": "007"},
    {"question": "null", "answer": " None"},
]
USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows=ROWS, header=None, **dialect):
    text = io.StringIO()
    lines = [header or list(rows[0]), *(row.values() for row in rows)]
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(lines)
    return text.getvalue()


def numbered(count, word="q"):
    return [{"prompt": f"{word}{number}", "completion": "a"} for number in range(count)]

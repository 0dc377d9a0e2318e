"""Files as people save them give the tokens of clean ones, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random

import datasets
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from nemo_like.data.readers import json_text
from nemo_like.data.readers.rows import MAX_CHARACTERS
from nemo_like.errors import UserError
from tests.data.samples import REPLY, ROWS, USER, jsonl, numbered, table


def binary(write, rows=ROWS):
    sink = io.BytesIO()
    write(pa.Table.from_pylist(rows), sink)
    return sink.getvalue()


SAVED = {
    "bom.jsonl": jsonl(ROWS).encode("utf-8-sig"),
    "utf-16.jsonl": jsonl(ROWS).encode("utf-16"),
    "utf-16-without-bom.jsonl": jsonl(ROWS).encode("utf-16-be"),
    "blank-lines.jsonl": jsonl(ROWS).replace("\n", "\r\n \r\n"),
    "empty-rows.jsonl": jsonl([{}, *ROWS, {"question": None, "answer": ""}]),
    "no-last-newline.jsonl": jsonl(ROWS).rstrip("\n"),
    "joined.jsonl": b"".join(jsonl([row]).encode("utf-8-sig") for row in ROWS),
    "key-case.jsonl": jsonl(ROWS).replace('"question"', '"Question "'),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": jsonl(ROWS),
    "lines.txt": jsonl(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "bom.json": json.dumps(ROWS).encode("utf-8-sig"),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "wrapped-indented.json": json.dumps({"data": ROWS}, indent=2),
    "plain.csv": table(),
    "bom.CSV": table().encode("utf-8-sig"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(delimiter=";"),
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "excel-unicode.txt": table(delimiter="\t").encode("utf-16"),
    "header-case.csv": table(header=[" QUESTION", "Answer "]),
    "title.csv": "Question, with its reply\n\n" + table(),
    "empty-rows.csv": table() + ",\n\n , \n",
    "empty-columns.csv": table([{"": "", **row, " ": ""} for row in ROWS]),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "spaces.csv": "question, answer\n"
    + table(quoting=csv.QUOTE_ALL).partition("\n")[2].replace('","', '", "'),
    "padded-title.csv": "Questions,\n,\n" + table(),
    "metadata.csv": "Author,Ann\nDate,May\n\n" + table(),
    "comment.csv": "# Exported, in May\n" + table(),
    "fenced.csv": f"```csv\n{table()}```\n",
    "fenced-reply.txt": f"Sure, here it is:\n\n```\n{table()}```\n\n",
    "rows.parquet": binary(parquet.write_table),
    "rows.arrow": binary(feather.write_feather),
    "rows.jsonl.gz": gzip.compress(jsonl(ROWS).encode()),
    "rows.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "rows.tsv.bz2": bz2.compress(table(delimiter="\t").encode()),
    "rows.csv.zst": pa.compress(table().encode("utf-8-sig"), "zstd", asbytes=True),
    "rows.parquet.gz": gzip.compress(binary(parquet.write_table)),
    "rows.parquet.zst": pa.compress(binary(parquet.write_table), "zstd", asbytes=True),
    "rows.arrow.zst": pa.compress(binary(feather.write_feather), "zstd", asbytes=True),
    "unpacked-by-a-browser.jsonl.gz": jsonl(ROWS),
    "packed.jsonl": gzip.compress(jsonl(ROWS).encode()),
    "joined.jsonl.gz": b"".join(gzip.compress(jsonl([row]).encode()) for row in ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_way_a_file_is_saved_does_not_change_its_tokens(prepare, name):
    assert prepare(SAVED[name], name).train.fingerprint == prepare(ROWS).train.fingerprint


def test_cells_stay_text_and_a_blank_one_is_never_a_word(prepare, shown):
    corpus = prepare("instruction,input,output\nNA,,007\nnull,1.50,nan\n", "rows.csv")
    assert shown(corpus.train) == [
        "<user NA> <assistant [007>]",
        "<user null  1.50> <assistant [nan>]",
    ]
    with pytest.raises(UserError, match=r"rows\.csv, line 2: the row has no reply"):
        prepare("question,answer\nWhy?,\n", "rows.csv")


def test_a_legacy_encoding_is_asked_for_and_not_guessed(prepare):
    data = "question,answer\nCafé?,Oui\n".encode("cp1252")
    with pytest.raises(UserError, match=r"line 2: .*data\.encoding"):
        prepare(data, "rows.csv")
    clean = prepare([{"question": "Café?", "answer": "Oui"}])
    assert prepare(data, "rows.csv", encoding="cp1252").train.fingerprint == clean.train.fingerprint


@pytest.mark.parametrize("spell", [json.dumps, repr])
@pytest.mark.parametrize(
    "row",
    [{"messages": [USER, REPLY]}, {"prompt": [USER], "completion": [REPLY]}, {"input_ids": [1, 2]}],
)
def test_a_cell_can_spell_a_list(prepare, row, spell):
    cells = {key: spell(value) for key, value in row.items()}
    assert prepare(table([cells]), "rows.csv").train.fingerprint == prepare([row]).train.fingerprint


def test_what_datasets_and_pandas_write_by_default(prepare, tmp_path):
    from datasets import Dataset

    rows = [{"prompt": [USER, REPLY, USER | {"content": "it's } {"}], "completion": [REPLY]}] * 2
    Dataset.from_list(rows).to_csv(tmp_path / "rows.csv")
    Dataset.from_list(rows).to_pandas().to_json(tmp_path / "rows.json")
    for name in ("rows.csv", "rows.json"):
        assert prepare(tmp_path / name).train.fingerprint == prepare(rows).train.fingerprint
    with pytest.raises(UserError, match="line 2: `prompt` starts as messages"):
        prepare(table([{"prompt": repr([USER])[:-3], "completion": "Hi"}]), "rows.csv")


def test_a_table_inside_a_cell_is_not_the_header(prepare):
    rows = [{"id": "1", "text": "Examples\n| Input | Output |\n| 1 | 2 |"}]
    assert prepare(table(rows), "rows.csv").train.fingerprint == prepare(rows).train.fingerprint


@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_a_row_with_known_names_is_not_the_header(prepare, shown, gap):
    lines = ["text,act,next", "Hello,greeting,greeting", "How?,question,answer", "Fine,answer,end"]
    assert shown(prepare(gap.join(lines), "rows.csv").train) == ["[Hello>]", "[How?>]", "[Fine>]"]


@pytest.mark.parametrize(
    ("separator", "answers"),
    [
        (",", ["Dear Ann\nThanks, Bob"]),
        ("\t", ["def f():\n\treturn 1"]),
        (",", ["Sum:\n1,000", "Well, no"]),
        (",", ["```\ncode\n```", "Long\n" * 40 + "text"]),
    ],
)
def test_a_cell_of_several_lines_is_not_a_stray_quote(prepare, separator, answers):
    rows = [{"question": "Hi", "answer": answer} for answer in answers]
    saved = prepare(table(rows, delimiter=separator), "rows.csv", max_length=400)
    assert saved.train.fingerprint == prepare(rows, max_length=400).train.fingerprint


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather])
@pytest.mark.parametrize("codec", ["gzip", "zstd", "bz2"])
def test_a_packed_file_is_read_out_of_order_where_its_format_needs_that(prepare, write, codec):
    noise = random.Random(0)
    rows = [row | {"noise": noise.randbytes(100_000).hex()} for row in numbered(8)]
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, codec) as stream:
        stream.write(binary(write, rows))
    packed = prepare(sink.getvalue().to_pybytes(), "rows.bin")
    assert packed.train.fingerprint == prepare(numbered(8)).train.fingerprint


@pytest.mark.parametrize("form", ["%s\n", "[%s]", '{"data": [%s]}'])
def test_numbers_are_trained_as_written_and_rewards_get_numbers(prepare, shown, form):
    for number in ("1.10", "0.00001", "1E3", "3.14159265358979323846", "Infinity"):
        data = form % f'{{"instruction": "Hi", "input": {number}, "answer": {number}}}'
        assert shown(prepare(data).train) == [f"<user Hi  {number}> <assistant [{number}>]"]
        answer = prepare(data, prompts=True).train.prompt(0).columns["answer"]
        assert (type(answer), answer) == (float, float(number))


def test_a_float_of_32_bits_gains_no_digits(prepare, shown, tmp_path):
    columns = {"question": ["Hi"], "answer": pa.array([0.1], pa.float32())}
    parquet.write_table(pa.table(columns), tmp_path / "rows.parquet")
    assert shown(prepare(tmp_path / "rows.parquet").train) == ["<user Hi> <assistant [0.1>]"]


def test_arrow_adds_no_null_keys_to_a_tool_schema(prepare, tmp_path):
    rows = [
        {"messages": [USER], "tools": [{"name": name, "properties": {name: {"type": "string"}}}]}
        for name in ("city", "date")
    ]
    features = datasets.Features(
        messages=datasets.List(datasets.Json()), tools=datasets.List(datasets.Json())
    )
    datasets.Dataset.from_list(rows, features).save_to_disk(tmp_path / "saved")
    for data in (binary(parquet.write_table, rows), tmp_path / "saved"):
        train = prepare(data, "rows.parquet", prompts=True).train
        assert [train.prompt(i).columns["tools"] for i in (0, 1)] == [row["tools"] for row in rows]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.tsv", 'question\tanswer\nHeight?\t"5 feet\nEmpty?\tx = ""\nWidth?\t3 inch"\n'),
        ("rows.csv", 'question,answer\nHeight?,"5 feet\nOther, fine\nWidth?,3 inch"\nLast,ok\n'),
    ],
)
def test_a_quote_that_may_join_rows_is_named(prepare, name, text):
    assert "on line 2 is closed on line 4" in "".join(prepare(text, name).notes)


def test_what_is_passed_over_is_reported(prepare):
    notes = prepare("Export of May\nid,question,answer\n1,a,b\n", "rows.csv").notes
    assert "'Export of May'" in notes[0] and "not trained on: id" in notes[1]


def test_a_json_array_is_read_across_blocks(prepare, monkeypatch):
    monkeypatch.setattr(json_text, "_BLOCK", 7)
    rows = numbered(20)
    assert prepare(json.dumps(rows), "a.json").train.fingerprint == prepare(rows).train.fingerprint
    with pytest.raises(UserError, match="line 82, item 21: the row has no known shape"):
        prepare(json.dumps([*rows, {"a": 1}], indent=1), "b.json")


BAD_LINES = {
    "not valid JSON": b'{"question": ',
    "no comments": b"// Exported in May",
    "same key twice": b'{"question": "q", "answer": "a", "answer": "b"}',
    "not a JSON object": b"[1]",
    "limit of 100 levels": b'{"text": "a", "b": ' + b"[" * 100 + b"]" * 100 + b"}",
    "nested deeper": b"[" * 100_000,
    "data.encoding": b'{"question": "caf\xe9", "answer": "a"}',
    "escaped emoji": b'{"question": "\\ud83d", "answer": "a"}',
    "keys are .'body'.": b'{"body": "a"}',
    "asks nothing": b'{"instruction": null, "input": "", "output": "a"}',
    "no reply": b'{"question": "q", "answer": null}',
    "no reply to": b'{"question": "q", "answer": NaN}',
    "list of messages": b'{"messages": []}',
    "role of .* is 'narrator'": b'{"conversations": [{"from": "narrator", "value": "a"}]}',
    "content` is None": b'{"messages": [{"role": "user", "content": null}]}',
    "not text": b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}',
    "id 258": b'{"input_ids": [1, 258]}',
    "list of integers": b'{"input_ids": [1, 2.5]}',
    "id -1": b'{"input_ids": [1, 2], "labels": [-1, 2]}',
    "has 1 entries": b'{"input_ids": [1, 2], "labels": [2]}',
    "no token": b'{"input_ids": []}',
}


@pytest.mark.parametrize("message", BAD_LINES)
def test_a_bad_row_is_named_by_file_and_line(prepare, tmp_path, message):
    with pytest.raises(UserError, match=f"rows.jsonl, line 5: .*{message}"):
        prepare(jsonl(ROWS).encode() + b"\n" + BAD_LINES[message])
    assert not any(path.is_dir() for path in (tmp_path / "cache" / "data").iterdir())


def test_bad_rows_can_be_skipped_and_are_then_counted(prepare):
    bad = b"\n".join(BAD_LINES.values())
    corpus = prepare(jsonl(ROWS).encode() + bad, bad_rows="skip")
    assert corpus.train.fingerprint == prepare(ROWS).train.fingerprint
    assert f"{len(BAD_LINES)} of {len(BAD_LINES) + 3} rows skipped" in corpus.notes[0]
    assert "line 6: the row is not valid JSON (an object has the same key" in corpus.notes[3]
    with pytest.raises(UserError, match=r"no row is left.*not valid JSON"):
        prepare(bad, bad_rows="skip")


STRAY_QUOTES = 'question\tanswer\nHeight?\t"5 feet\nOther\tfine\nWidth?\t3 inch"\nLast\tok\n'


def damaged(name):
    data = SAVED[name]
    return data[:6] + b"\xff" * 20 + data[26:]


BROKEN = {
    "comma.csv": ("question,answer\na,b\n1,000,c\n", "line 3: the row has 3 cells"),
    "break.csv": ('question,answer\n"a\nb",c\nd\ne,f\n', "line 4: the row has 1 cells"),
    "quote.csv": ('question,answer\n"a,b\nc,d\n', "line 2: the row cannot be read"),
    "twice.csv": ("question,answer,Answer\na,b,c\n", "line 1: two columns"),
    "no-header.csv": ("Why?,Because.\n", r"no header.*data\.columns\.question"),
    "unknown.csv": ("Frage,Antwort\nWas?,Das\nWort?,text\nWer?,Er\n", "line 1: .*'Frage,Antwort'"),
    "unknown-wide.csv": ("Frage,Antwort,Notiz\nWort?,text,\nWer?,Er,\n", "line 1: .*no header"),
    "unknown-narrow.csv": ("Satz\nHallo\ntext\nWelt\n", "line 1: .*no header"),
    "unknown-labels.tsv": ("a\tb\nx\ty\nquestion\tanswer\nz\tw\n", "line 1: .*no header"),
    "stray.tsv": (STRAY_QUOTES, "quote .* on line 2 is closed on line 4"),
    "stray.csv": (STRAY_QUOTES.replace("\t", ","), "quote .* on line 2 is closed on line 4"),
    "stray-first.csv": ('question,answer\n"a,b\nc",d\ne,f\n', "quote .* on line 2"),
    "after-fence.csv": ("```\nquestion,answer\na,b\n```\nc,d\n", "line 5: .*Markdown fence"),
    "fenced.jsonl": (f"```json\n{jsonl(ROWS)}```\n", "Markdown fence"),
    "markdown.txt": ("| question | answer |\n|---|---|\n| a | b |\n", "Markdown table"),
    "header-only.csv": ("question,answer\n", "has no rows"),
    "empty.jsonl": ("\n", "has no rows"),
    "cut.json": (json.dumps(ROWS)[:-1], "no closing"),
    "syntax.json": ('[\n{"text": "a"},\n{"text":\n oops}]', "line 4: .*not valid JSON"),
    "cut.jsonl.gz": (SAVED["rows.jsonl.gz"][:-12], "cut short"),
    "cut.csv.zst": (SAVED["rows.csv.zst"][:-12], "cut short"),
    "cut.parquet": (SAVED["rows.parquet"][:-12], "cut short"),
    "damaged.jsonl.gz": (damaged("rows.jsonl.gz"), "damaged"),
    "damaged.json.xz": (damaged("rows.json.xz"), "damaged"),
    "damaged.tsv.bz2": (damaged("rows.tsv.bz2"), "damaged"),
    "damaged.csv.zst": (damaged("rows.csv.zst"), "damaged"),
    "comma.csv.gz": (gzip.compress(b'question,answer\n"a,b\n'), "line 2: the row cannot be read"),
    "book.xlsx": (b"PK\x03\x04...", "Save it as CSV"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_or_ambiguous_file_is_refused_with_its_cause(prepare, name):
    data, message = BROKEN[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        prepare(data, name)


@pytest.mark.parametrize("form", ['{"text": "%s"}', '[{"text": "%s"}]', "text\n%s"])
def test_a_row_past_the_size_limit_is_refused(prepare, form):
    with pytest.raises(UserError, match="longer than the limit of 32,000,000 characters"):
        prepare(form % ("a" * MAX_CHARACTERS + "a"), "rows.txt")

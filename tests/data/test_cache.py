"""Tokenising once: the cache, its key, and the worker processes."""

import errno
import fcntl
import multiprocessing
import os
import pickle
import re
import resource
import runpy
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from nemo_like.data import cache
from nemo_like.data.chat.row_encoder import EncodedRow, RowEncoder
from nemo_like.data.store import tokenise
from nemo_like.errors import UserError
from tests import harness
from tests.data.samples import ROWS, jsonl, numbered
from tests.harness import ROOT, read_jsonl

PACKAGE = ROOT / "nemo_like"


def test_workers_change_nothing_and_leave_nothing_running(prepare, tmp_path):
    rows = numbered(1500)
    rows[700] = rows[1400] = {"prompt": "no reply"}
    threads, children = threading.enumerate(), multiprocessing.active_children()
    together = prepare(rows, workers=3, bad_rows="skip")
    with pytest.raises(UserError, match="line 701: "):
        prepare(rows, workers=3)
    assert set(threading.enumerate()) <= set(threads)
    assert set(multiprocessing.active_children()) <= set(children)
    (tmp_path / "cache").rename(tmp_path / "earlier")
    alone = prepare(rows, workers=1, bad_rows="skip")
    assert (together.train.fingerprint, together.notes) == (alone.train.fingerprint, alone.notes)


def _tokenise_slowly():
    def encode(*_):
        print(f"worker {os.getpid()}", flush=True)
        time.sleep(0.0005)
        return EncodedRow()

    RowEncoder.encode = encode


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_workers_end_with_their_parent(save, tmp_path, number, status):
    overrides = "task=preview", "model=tiny", f"data.train={save(numbered(50_000))}"
    settings = "data.workers=2", "cache_dir=cache"
    run = harness.start(tmp_path, *overrides, *settings, prepare=_tokenise_slowly)
    workers = run.wait_for("worker").family()
    (os.killpg if number == signal.SIGINT else os.kill)(run.process.pid, number)
    assert "Traceback" not in run.finish(status).output
    harness.wait_until(lambda: all(map(harness.is_gone, workers)))
    assert len(workers) == 2 and not list(tmp_path.glob("cache/data/*/about.json"))


def _interrupt_each_fork():
    os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGINT))


def test_a_worker_ignores_ctrl_c_from_its_first_moment(save, tmp_path):
    overrides = "task=preview", "model=tiny", f"data.train={save(numbered(5_000))}"
    settings = "data.workers=2", "cache_dir=cache"
    run = harness.start(tmp_path, *overrides, *settings, prepare=_interrupt_each_fork)
    assert "KeyboardInterrupt" not in run.finish().output


def test_a_large_file_is_hashed_again_only_after_a_change(save, tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_like.storage.file_memo.SETTLED_S", -1)
    path = Path(save("a" * 2**20))
    first = cache.file_digest(path, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_read_digest", None)
        assert cache.file_digest(path, tmp_path) == first
    save("b" * 2**20)
    os.utime(path, (0, 0))
    assert cache.file_digest(path, tmp_path) != first


def test_the_cache_follows_content_and_settings_but_not_paths(prepare, tiny, tmp_path):
    first = prepare(ROWS).train
    assert prepare(ROWS, "copy.jsonl").train.folder == first.folder
    assert prepare(ROWS[::-1]).train.fingerprint != first.fingerprint
    assert prepare(ROWS, prompts=True).train.fingerprint != first.fingerprint
    roomier = prepare(ROWS, max_length=300).train
    assert roomier.folder != first.folder and roomier.fingerprint == first.fingerprint

    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "Be brief." + tokenizer.chat_template
    tokenizer.save_pretrained(tmp_path / "model")
    other = prepare(ROWS, source=replace(tiny, folder=tmp_path / "model")).train
    assert (other.lengths - first.lengths).tolist() == [9, 9, 9]


@pytest.fixture
def changes_the_key(tmp_path, monkeypatch):
    """Whether an edit of this file of the package would change the names of cached folders."""
    copy = tmp_path / "package"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache, "_PACKAGE", copy)

    def edit(path):
        before = cache._code_digest.__wrapped__()
        with (copy / path.relative_to(PACKAGE)).open("a") as file:
            file.write("\n")
        return cache._code_digest.__wrapped__() != before

    return edit


def test_every_file_of_the_data_package_is_in_the_key(changes_the_key):
    files = [path for path in PACKAGE.glob("data/**/[!.]*") if path.is_file()]
    files = [path for path in files if path.parent.name not in ("__pycache__", "bundled")]
    assert {".py", ".jinja"} <= {path.suffix for path in files}
    assert [path for path in files if not changes_the_key(path)] == []
    assert not changes_the_key(PACKAGE / "errors.py")


def test_all_our_code_that_runs_on_rows_is_in_the_key(prepare, changes_the_key, monkeypatch):
    write_source, ran = tokenise._write_source, set()

    def traced(*arguments):
        sys.setprofile(lambda frame, *_: ran.add(frame.f_code.co_filename))
        try:
            write_source(*arguments)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(tokenise, "_write_source", traced)
    for prompts in (False, True):
        prepare([*ROWS, {"text": "a"}, {"input_ids": [5, 6]}], prompts=prompts, workers=1)
    ours = [path for path in map(Path, ran) if path.is_relative_to(PACKAGE)]
    assert PACKAGE / "sample.py" in ours
    assert [path for path in ours if not changes_the_key(path)] == []


def test_rows_keep_the_origins_that_stored_runs_know_them_by(prepare):
    rows = [{"question": "q", "answer": "a"}, {"text": "t"}, {"input_ids": [5, 6]}]
    origins = [-5609408242796882945, 4662647891888362730, 7961498823720103097]
    assert prepare(rows).train.index["origin"].tolist() == origins


def test_a_data_set_pickles_as_its_path(prepare):
    train = prepare(ROWS * 50).train
    pickled = pickle.dumps(train)
    assert len(pickled) < 1000
    assert pickle.loads(pickled).sample(100).labels.tolist() == train.sample(1).labels.tolist()


@contextmanager
def limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def tokens(dataset):
    return [dataset.sample(row).input_ids.tolist() for row in range(len(dataset))]


def before_each_row(monkeypatch, action):
    encode = RowEncoder.encode

    def patched(*arguments):
        action()
        return encode(*arguments)

    monkeypatch.setattr(RowEncoder, "encode", patched)


@pytest.mark.parametrize("failure", [None, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_of_many_who_ask_at_once_one_tokenises_with_or_without_flock(
    prepare, save, monkeypatch, failure
):
    def no_flock(*_):
        raise OSError(failure, os.strerror(failure))

    if failure:
        monkeypatch.setattr(fcntl, "flock", no_flock)
    path, rows_seen = Path(save(ROWS)), []
    before_each_row(monkeypatch, lambda: rows_seen.append(time.sleep(0.05)))
    with ThreadPoolExecutor(3) as pool:
        corpora = list(pool.map(prepare, [path] * 3))
    assert [len(corpus.train) for corpus in corpora] == [3] * 3 and len(rows_seen) == 3


@pytest.mark.parametrize("tail", [jsonl(numbered(5)), '{"prompt": "half a li'])
def test_a_file_that_changes_while_it_is_tokenised_is_not_cached(prepare, save, monkeypatch, tail):
    rows = numbered(1200)
    path, pending = Path(save(rows)), [tail]

    def append_once():
        with path.open("a") as file:
            file.write(pending.pop() if pending else "")

    with monkeypatch.context() as patch:
        before_each_row(patch, append_once)
        with pytest.raises(UserError, match=r"rows\.jsonl changed while it was read"):
            prepare(path, workers=1)
    assert len(prepare(rows, "old copy.jsonl", workers=1).train) == 1200


@pytest.mark.parametrize("damage", ["half", "empty", "gone"])
def test_any_damaged_cache_file_is_rebuilt(prepare, save, tmp_path, damage):
    (tmp_path / "folder").mkdir()
    save(numbered(4), "folder/a.jsonl")
    sources = [str(tmp_path / "folder"), save(numbered(4, "r"))]

    def read():
        corpus = prepare(train=sources, validation_fraction=0.25)
        return tokens(corpus.train), tokens(corpus.validation), corpus.notes

    expected, files = read(), sorted(tmp_path.glob("cache/data/*/*"))
    assert len(files) >= 12
    for path in files:
        if damage == "gone":
            path.unlink()
        else:
            os.truncate(path, path.stat().st_size // 2 if damage == "half" else 0)
        assert read() == expected, path


@pytest.mark.parametrize("mixed", [False, True])
def test_a_full_disk_is_named_and_spoils_nothing(prepare, save, mixed):
    first, second = save(numbered(20), "a.jsonl"), save(numbered(20, "r"), "b.jsonl")
    if mixed:  # Then only the mixture's index is left to write.
        prepare(train=first), prepare(train=second)
    with limit(resource.RLIMIT_FSIZE, 560), pytest.raises(UserError, match="not full"):
        prepare(train=[first, second])
    assert len(prepare(train=[first, second]).train) == 40


def test_the_bundled_data_is_what_its_script_writes(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["make_demo_data.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "scripts" / "make_demo_data.py"), run_name="__main__")
    lines = []
    for name in ("demo_train.jsonl", "demo_validation.jsonl"):
        text = (ROOT / "nemo_like" / "data" / "bundled" / name).read_text()
        assert text == (tmp_path / name).read_text()
        lines += text.splitlines()
    assert len(set(lines)) == 256 + 32


def test_the_calculator_data_is_what_its_script_writes_and_no_product_repeats():
    products = []
    for name, rows in runpy.run_path(str(ROOT / "scripts/make_calculator_data.py"))[
        "files"
    ]().items():
        assert read_jsonl(ROOT / "nemo_like/data/bundled" / name) == rows
        for row in rows:
            question = row.get("question") or row["messages"][0]["content"]
            products.append(frozenset(re.findall(r"\d+", question)))
    assert len(set(products)) == 96 + 400 + 100


def test_the_special_tokens_that_are_targets_are_recorded(prepare, tiny, save):
    start, end = tiny.tokenizer().convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    assert prepare(ROWS).special_targets == [end]
    assert prepare(ROWS, prompts=True).special_targets == []
    first_only = save([{"input_ids": [start, 5, 6]}], "first.jsonl")
    later = save([{"input_ids": [5, start, 6]}], "later.jsonl")
    assert prepare(train=first_only, validation=later).special_targets == []
    assert prepare(train=[save(ROWS), later]).special_targets == sorted([start, end])


def test_only_a_run_with_chats_takes_the_template(prepare, tiny):
    for prompts in (False, True):
        assert prepare(ROWS, prompts=prompts).chat_template == tiny.tokenizer().chat_template
        plain = prepare([{"input_ids": [5, 6]}], prompts=prompts)
        assert plain.chat_template is None and plain.end_of_turn is None


def test_a_note_counts_both_rows_and_samples(prepare, monkeypatch):
    encode = RowEncoder.encode

    def remarking(self, row, note):
        for _ in range(5):
            note("give {samples} short samples")
        return encode(self, row, note)

    monkeypatch.setattr(RowEncoder, "encode", remarking)
    assert "300 of 300 rows give 1,500 short samples" in prepare(numbered(300)).notes[0]


def test_the_training_files_are_known_by_their_content(prepare, tmp_path):
    first, copy = prepare(ROWS), prepare(ROWS, "copy.jsonl", system_prompt="Be brief.")
    assert copy.train_files == [tmp_path / "copy.jsonl"]
    assert copy.train_files_digest == first.train_files_digest
    assert prepare(ROWS[1:]).train_files_digest != first.train_files_digest

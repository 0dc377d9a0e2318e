"""Tokenising once: the cache, its key, and the worker processes."""

import multiprocessing
import os
import pickle
import runpy
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from nemo_like.data import cache
from nemo_like.data.cache import build_once
from nemo_like.data.recipe import Recipe
from nemo_like.errors import UserError
from tests import harness
from tests.data.samples import ROWS, numbered
from tests.harness import ROOT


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
    def records(*_):
        print(f"worker {os.getpid()}", flush=True)
        time.sleep(0.0005)
        return [], []

    Recipe.records = records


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


def test_a_large_file_is_hashed_again_only_after_a_change(save, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_S", -1)
    path = Path(save("a" * 2**20))
    first = cache.file_digest(path, tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(cache, "_read_digest")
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


def test_a_data_set_pickles_as_its_path(prepare):
    train = prepare(ROWS * 50).train
    pickled = pickle.dumps(train)
    assert len(pickled) < 1000
    assert pickle.loads(pickled).sample(100).labels.tolist() == train.sample(1).labels.tolist()


def test_of_many_who_ask_at_once_one_builds_and_all_see_the_whole(tmp_path):
    folder, builds = tmp_path / "key", []

    def build(draft):
        builds.append(draft)
        time.sleep(0.1)
        (draft / "part").write_text("whole")

    def ask(_):
        build_once(folder, build)
        return (folder / "part").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == ["whole"] * 4
    assert len(builds) == 1


def test_the_bundled_data_is_what_its_script_writes(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["make_demo_data.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "scripts" / "make_demo_data.py"), run_name="__main__")
    lines = []
    for name in ("demo_train.jsonl", "demo_validation.jsonl"):
        text = (ROOT / "nemo_like" / "data" / "bundled" / name).read_text()
        assert text == (tmp_path / name).read_text()
        lines += text.splitlines()
    assert len(set(lines)) == 256 + 32


def test_the_special_tokens_that_are_targets_are_recorded(prepare, tiny, save):
    start, end = tiny.tokenizer().convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    assert prepare(ROWS).special_targets == [end]
    assert prepare(ROWS, prompts=True).special_targets == []
    first_only = save([{"input_ids": [start, 5, 6]}], "first.jsonl")
    later = save([{"input_ids": [5, start, 6]}], "later.jsonl")
    assert prepare(train=first_only, validation=later).special_targets == []
    assert prepare(train=[save(ROWS), later]).special_targets == sorted([start, end])


def test_the_training_files_are_known_by_their_content(prepare, tmp_path):
    first, copy = prepare(ROWS), prepare(ROWS, "copy.jsonl", system_prompt="Be brief.")
    assert copy.train_files == [tmp_path / "copy.jsonl"]
    assert copy.train_files_digest == first.train_files_digest
    assert prepare(ROWS[1:]).train_files_digest != first.train_files_digest

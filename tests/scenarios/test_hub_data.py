"""Hub data sets and the user's own caches, login and offline mode, on a hub on the loopback."""

# ruff: noqa: F811

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_like.errors import UserError
from tests import harness
from tests.data.conftest import prepare, save, tiny  # noqa: F401
from tests.data.samples import ROWS
from tests.data.test_hub import HARD, fetched, hub  # noqa: F401

LOAD_DATASET = """
import datasets
datasets.config.USE_PARQUET_EXPORT = False
datasets.load_dataset("org/set", "hard")
"""


def test_what_load_dataset_cached_serves_online_and_offline(hub, prepare, monkeypatch, tmp_path):
    subprocess.run([sys.executable, "-c", LOAD_DATASET], check=True)
    (tmp_path / "home" / "hub").rename(tmp_path / "elsewhere")  # Only the prepared rows are left.
    hub.requests.clear()
    assert prepare(train=HARD).train.fingerprint == prepare(ROWS).train.fingerprint
    assert not fetched(hub)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.requests.clear()
    assert len(prepare(train=HARD, validation=HARD).validation) == 1
    with pytest.raises(UserError, match="revision v2 is not cached"):
        prepare(train=HARD | {"revision": "v2"})
    assert not hub.requests


def test_a_prepared_cache_dir_holds_every_download_and_needs_no_hub(hub, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "token").write_text("hf_made_up")
    job = "model=tiny", "data.train={path:org/set,subset:hard}", "cache_dir=cache"
    env = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
    harness.start(tmp_path, "task=prepare", *job, env=env).finish()
    assert fetched(hub) == ["train.jsonl"] and hub.logins == {"Bearer hf_made_up"}
    assert not list((tmp_path / "home").rglob("*set*"))
    hub.requests.clear()
    run = harness.start(tmp_path, "task=preview", "run_dir=run", *job, env=env).finish()
    assert len(harness.read_jsonl(run.run_dir / "preview.jsonl")) == 3 and not hub.requests


def test_a_copy_that_was_cut_short_is_made_again(hub, prepare, tmp_path):
    expected = prepare(train=HARD).train.fingerprint
    (path,) = tmp_path.glob("cache/hub-data/*/train/*.arrow")
    os.truncate(path, path.stat().st_size // 2)
    assert prepare(train=HARD).train.fingerprint == expected


def test_a_rate_limit_on_any_request_is_waited_out(hub, prepare):
    limited = set()

    def first_time_only(path):
        if path in limited or not ("/api/" in path or path.endswith(".jsonl")):
            return None
        limited.add(path)
        return 429

    hub.refusal = first_time_only
    assert len(prepare(train=HARD).train) == 3 and len(limited) >= 3


def test_ranks_that_wait_share_a_refusal_and_a_later_job_asks_again(hub, prepare):
    def ask(_):
        with pytest.raises(UserError, match=r"could not be loaded from the hub"):
            prepare(train=HARD)

    hub.refusal = lambda path: time.sleep(0.2) or 403
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(ask, range(3)))
    assert sum(path.endswith("README.md") for _, path in hub.requests) == 1
    hub.refusal = lambda path: None
    assert len(prepare(train=HARD).train) == 3


def test_a_set_with_several_subsets_names_them(hub, prepare):
    with pytest.raises(UserError, match=r"easy.*hard.*subset:NAME"):
        prepare(train="org/set")

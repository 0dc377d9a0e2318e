"""A hub data set through the real `datasets` library, from a small hub on the loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from nemo_like.errors import UserError
from tests.data.samples import ROWS, jsonl

COMMIT = "0" * 40
HARD = {"path": "org/set", "subset": "hard"}
CARD = """---
configs:
- {config_name: easy, data_files: [{split: train, path: test.jsonl}]}
- config_name: hard
  data_files: [{split: train, path: train.jsonl}, {split: test, path: test.jsonl}]
---
"""
FILES = {"README.md": CARD, "train.jsonl": jsonl(ROWS), "test.jsonl": jsonl(ROWS[:1])}
TREE = [
    {"type": "file", "path": name, "size": len(text.encode()), "oid": COMMIT}
    for name, text in FILES.items()
]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        self.server.logins.add(self.headers.get("Authorization"))
        if status := self.server.refusal(path):
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        if "/resolve/" in path:
            text = FILES.get(path.rpartition("/")[2])
        elif "/tree/" in path:
            text = json.dumps(TREE) if path.endswith(COMMIT) else None
        else:
            text = json.dumps({"id": "org/set", "sha": COMMIT})
        body = (text or "").encode()
        self.send_response(404 if text is None else 200)
        if text is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_HEAD = do_GET

    def log_message(self, *_):
        """Keep the test's output quiet."""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.logins, server.refusal = [], set(), lambda path: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_TOKEN", "HF_TOKEN_PATH"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # That would ask another host.
        yield server
        server.shutdown()


def fetched(hub):
    """The data files that were downloaded."""
    paths = [path for command, path in hub.requests if command == "GET"]
    return [path.rpartition("/")[2] for path in paths if path.endswith(".jsonl")]


def test_only_the_wanted_split_is_downloaded_and_only_once(hub, prepare, tmp_path):
    corpus = prepare(train=HARD)
    assert corpus.train.fingerprint == prepare(ROWS).train.fingerprint
    assert fetched(hub) == ["train.jsonl"]
    assert list((tmp_path / "home" / "hub").rglob("train.jsonl"))
    assert len(prepare(train=HARD, validation=HARD).validation) == 1
    assert fetched(hub) == ["train.jsonl", "test.jsonl"]
    hub.requests.clear()
    assert len(prepare(train=HARD | {"split": "test"}, max_length=100).train) == 1
    with pytest.raises(UserError, match=r"no split named dev.*'train', 'test'"):
        prepare(train=HARD | {"split": "dev"})
    assert not hub.requests

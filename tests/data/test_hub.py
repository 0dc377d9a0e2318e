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
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # That would ask another host.
        yield server
        server.shutdown()


def test_a_hub_data_set_is_downloaded_once_into_the_cache(hub, prepare, tmp_path):
    with pytest.raises(UserError, match=r"easy.*hard.*subset:NAME"):
        prepare(train="org/set")
    source = {"path": "org/set", "subset": "hard"}
    corpus = prepare(train=source, validation=source)
    assert corpus.train.fingerprint == prepare(ROWS).train.fingerprint
    assert len(corpus.validation) == 1
    assert not list((tmp_path / "home").rglob("*set*"))
    hub.shutdown()
    hub.server_close()
    assert len(prepare(train=source | {"split": "test"}, max_length=100).train) == 1

"""A hub model through the real huggingface_hub, from a small hub on the loopback."""

import hashlib
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import peft
import pytest
import torch
from huggingface_hub import constants, hf_api, snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_like.config.model import ModelConfig
from nemo_like.errors import UserError
from nemo_like.models.hub import HubModel
from nemo_like.models.source import open_model
from nemo_like.models.tiny import byte_tokenizer
from tests import reference

NAME, OLD, NEW = "org/model", "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.commits`. The first requests get the errors in `server.refusals`."""

    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path
        if NAME not in path:
            return self.answer(404, code="RepoNotFound")
        server.requests.append((self.command, path))
        if server.refusals:
            status, code = server.refusals.pop()
            return self.answer(status, code=code)
        kind, revision, *file = (path.split(NAME)[1] or "/revision/main").split("/", 3)[1:]
        commit = server.refs.get(revision, revision)
        if commit not in server.commits:
            return self.answer(404, code="RevisionNotFound")
        files = server.commits[commit]
        if kind == "revision":
            siblings = [{"rfilename": name} for name in files]
            about = {"id": NAME, "sha": commit, "siblings": siblings}
            return self.answer(200, json.dumps(about).encode())
        if kind == "tree" and not file:
            tree = [
                {"type": "file", "path": name, "size": len(body), "oid": commit}
                for name, body in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if file[0] not in files:
            return self.answer(404, code="EntryNotFound", commit=commit)
        return self.answer(200, files[file[0]], commit=commit)

    do_HEAD = do_GET

    def answer(self, status, body=b"", code="", commit=""):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        """Keep the test's output quiet."""


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    """Two commits that differ in config, tokenizer and weights. Their weights are sharded."""
    commits = {}
    for commit, layers in ((OLD, 1), (NEW, 2)):
        whole, folder = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("shards")
        reference.make_model(whole, num_hidden_layers=layers)
        reference.load(whole).save_pretrained(folder, max_shard_size="30KB")
        tokenizer = byte_tokenizer()
        tokenizer.chat_template = commit
        tokenizer.save_pretrained(folder)
        (folder / "trainer_state.json").write_text("{}")  # from_pretrained leaves it on the hub.
        commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
    return commits


@pytest.fixture
def hub(commits, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.refs = dict(commits), {"main": NEW, "v1": OLD}
        server.requests, server.refusals = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        # huggingface_hub and transformers have read the environment already.
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    def fetch(weights=True, **settings):
        return open_model(ModelConfig(NAME, **settings), tmp_path / "cache", weights=weights)

    return fetch


def contents(source):
    return source.architecture.layers, source.tokenizer().chat_template, source.commit


@pytest.mark.parametrize(
    ("revision", "expected"), [(None, (2, NEW, NEW)), ("v1", (1, OLD, OLD)), (OLD, (1, OLD, OLD))]
)
def test_a_revision_chooses_all_the_files(fetch, hub, revision, expected):
    assert contents(fetch(revision=revision)) == expected
    hub.requests.clear()
    assert contents(fetch(revision=revision)) == expected
    assert hub.requests == []


def test_the_weights_come_from_the_commit_that_gave_the_config(fetch, hub):
    assert fetch(weights=False).architecture.layers == 2
    assert not any(path.endswith(".safetensors") for _, path in hub.requests)
    hub.refs["main"] = OLD
    assert fetch().architecture.layers == 2
    snapshot_download(NAME)  # Another program follows main.
    assert contents(fetch()) == (1, OLD, OLD)
    assert contents(fetch(revision=NEW)) == (2, NEW, NEW)


@pytest.mark.parametrize("with_tokenizer", [True, False])
def test_what_from_pretrained_cached_is_enough_offline(fetch, monkeypatch, with_tokenizer):
    AutoModelForCausalLM.from_pretrained(NAME)
    if with_tokenizer:
        AutoTokenizer.from_pretrained(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    source = fetch()
    assert source.architecture.layers == 2
    assert (source.tokenizer() is not None) == with_tokenizer


def test_a_missing_processor_is_reported_with_a_cure_that_works(hub, caplog, monkeypatch):
    config = json.loads(hub.commits[NEW]["config.json"]) | {"vision_config": {"depth": 1}}
    files = {"config.json": json.dumps(config).encode(), "preprocessor_config.json": b"{ }"}
    hub.commits[NEW] = hub.commits[NEW] | files
    AutoModelForCausalLM.from_pretrained(NAME)
    AutoTokenizer.from_pretrained(NAME)
    caplog.set_level("INFO", "nemo_like")
    model = HubModel(ModelConfig(NAME), True, None)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        model.snapshot()
    assert f"hf download {NAME} --revision {NEW} --include '*.json'" in caplog.text

    caplog.clear()
    snapshot_download(NAME, revision=NEW, allow_patterns="*.json")
    assert (model.snapshot() / "preprocessor_config.json").exists()
    assert "no processor" not in caplog.text


def test_a_download_that_was_cut_short_is_finished_or_refused(fetch, monkeypatch):
    (fetch().folder / "chat_template.jinja").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(UserError, match="first run task=prepare"):
            fetch()
    assert fetch().tokenizer().chat_template == NEW


def test_shards_of_any_name_and_the_processor_are_fetched(fetch, hub, monkeypatch):
    files = {"preprocessor_config.json": b"{}"}
    for name, body in hub.commits[NEW].items():
        if name.endswith("index.json"):
            body = body.replace(b'"model-', b'"layers-')
        files[name.replace("model-", "layers-")] = body
    hub.commits[NEW] = files
    processor = fetch().folder / "preprocessor_config.json"
    processor.unlink()  # As in a cache that only a model's and a tokenizer's classes have filled.
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert fetch().architecture.layers == 2
    fetch()
    assert processor.exists()


def test_weights_that_cannot_be_read_are_not_fetched(fetch, hub):
    config = json.loads(hub.commits[NEW]["config.json"])
    config["quantization_config"] = {"quant_method": "gptq"}
    hub.commits[NEW] = hub.commits[NEW] | {"config.json": json.dumps(config).encode()}
    with pytest.raises(UserError, match="quant_method=gptq"):
        fetch()
    assert not any(path.endswith(".safetensors") for _, path in hub.requests)


def test_too_many_requests_are_retried(fetch, hub):
    hub.refusals += [(429, "")] * 2
    assert fetch().architecture.layers == 2


def test_of_several_ranks_only_one_asks(fetch, hub):
    with ThreadPoolExecutor(4) as pool:
        sources = list(pool.map(lambda _: fetch(), range(4)))
    assert {source.tokenizer().chat_template for source in sources} == {NEW}
    assert set(Counter(hub.requests).values()) == {1}


def test_refusals_name_their_cause(fetch, hub):
    with pytest.raises(UserError, match=r"no branch, tag or commit model\.revision=v9"):
        fetch(revision="v9")
    hub.refusals.append((403, "GatedRepo"))
    with pytest.raises(UserError, match=r"is gated\. .*hf auth login"):
        fetch()
    hub.commits[NEW] = {"adapter_config.json": b'{"base_model_name_or_path": "org/base"}'}
    with pytest.raises(UserError, match=r"is a PEFT adapter, and has no adapter_model"):
        fetch()


@pytest.mark.parametrize("other_files", [[], ["config.json"]])
def test_an_adapter_on_the_hub_gets_the_revision_of_its_base(fetch, hub, tmp_path, other_files):
    base = AutoModelForCausalLM.from_pretrained(NAME, revision="v1", cache_dir=tmp_path / "other")
    config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(base, config, revision="v1")
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    files = {path.name: path.read_bytes() for path in (tmp_path / "adapter").iterdir()}
    commit = "c" * 40
    hub.commits[commit] = files | {name: hub.commits[NEW][name] for name in other_files}
    hub.refs["tuned"] = commit
    hub.requests.clear()

    assert contents(fetch(weights=False, revision="tuned")) == (1, OLD, commit)
    assert not any("/model-0" in path for _, path in hub.requests)
    source, ids = fetch(revision="tuned"), torch.arange(9)[None]
    torch.testing.assert_close(reference.load(source.folder)(ids).logits, adapted(ids).logits)
    hub.refusals += [(403, "GatedRepo")] * 9  # The cache is enough now.
    assert fetch(revision="tuned").folder == source.folder

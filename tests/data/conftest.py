from pathlib import Path

import pytest

from nemo_like.config.data import DataConfig
from nemo_like.config.model import ModelConfig
from nemo_like.data.corpus import prepare_corpus
from nemo_like.models.source import open_model
from tests.data.samples import jsonl


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return open_model(ModelConfig("tiny"), tmp_path_factory.mktemp("cache"), weights=False)


@pytest.fixture
def save(tmp_path):
    """Write rows, text or bytes to a file, and give its path."""

    def save(data, name="rows.jsonl"):
        data = jsonl(data) if isinstance(data, list) else data
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return str(tmp_path / name)

    return save


@pytest.fixture
def prepare(tiny, save, tmp_path):
    """The corpus of a path, of a file's content, or of `train=`, for a model of that `context`."""

    def run(data=None, name="rows.jsonl", source=tiny, context=200, prompts=False, **settings):
        rows = settings.pop("rows", "prompts" if prompts else "samples")
        if data is not None:
            settings["train"] = str(data) if isinstance(data, Path) else save(data, name)
        config, cache = DataConfig(**settings), tmp_path / "cache"
        config.check()
        limit = config.max_length or context
        return prepare_corpus(config, source, cache, max_length=limit, rows=rows)

    return run


@pytest.fixture
def shown(tiny):
    """A data set's samples as text, with the targets in [brackets]."""
    decode = tiny.tokenizer().decode

    def show(sample):
        pieces, trained = [], False
        for token, label in zip(sample.input_ids, sample.labels, strict=True):
            if trained != (label >= 0):
                pieces.append(ord("]" if trained else "[") - ord("!"))  # The byte tokenizer's ids.
            pieces.append(token)
            trained = label >= 0
        text = decode(pieces) + "]" * int(trained)
        return text.replace("<|im_start|>", "<").replace("<|im_end|>", ">").replace("\n", " ")

    def show_all(dataset, pairs=False):
        rows = range(len(dataset))
        if pairs:
            return [show(side).strip() for row in rows for side in dataset.pair(row).sides]
        return [show(dataset.sample(row)).strip() for row in rows]

    return show_all

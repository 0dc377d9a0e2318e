"""Which files a folder or a glob gives to each key. `datasets` is the reference for splits."""

import json
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from nemo_like.errors import UserError
from tests.data.samples import ROWS, jsonl

CARD = """---
configs:
- config_name: easy
  default: true
  data_files:
  - {split: train, path: [z.jsonl, "more/*.jsonl"]}
  - {split: test, path: a.jsonl}
- {config_name: hard, data_dir: hard}
---
"""
CARD_FILES = "a.jsonl z.jsonl more/test.jsonl hard/train.jsonl hard/dev.jsonl"
SHARDS = "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet"
# The files of the training split, of the validation split, and of neither.
LAYOUTS = [
    ("train.jsonl", "test.jsonl", ""),
    ("train.jsonl", "validation.jsonl", "test.jsonl stats.json"),
    ("my_training_1.jsonl my_training_2.jsonl", "my.dev.jsonl", "testing.jsonl contest.jsonl"),
    ("a/train.jsonl b/train.jsonl", "a/val.jsonl b/valid.jsonl", "a/eval.jsonl"),
    ("train/a.jsonl train/b/c.jsonl", "testing/a.jsonl", "loose.jsonl"),
    (SHARDS, "data/test-00000-of-00001.parquet", "data/extra-00000-of-00001.parquet"),
]


@pytest.fixture
def folder(tmp_path):
    """Make a folder of files, each of which has its own name as its one row."""

    def make(names, card=None, root="set"):
        for name in names.split():
            path, rows = tmp_path / root / name, [{"prompt": name, "completion": "a"}]
            path.parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".parquet"):
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
            else:
                path.write_text(jsonl(rows))
        if card:
            (tmp_path / root / "README.md").write_text(card)
        return str(tmp_path / root)

    return make


@pytest.fixture
def read(shown):
    """The names of the files that a data set's rows came from."""
    return lambda dataset: " ".join(text.partition("[")[0] for text in shown(dataset))


@pytest.mark.parametrize(("train", "validation", "others"), LAYOUTS)
def test_each_key_takes_its_split(prepare, folder, read, tmp_path, train, validation, others):
    path = folder(f"{train} {validation} {others}")
    corpus = prepare(train=path)
    assert read(corpus.train) == train
    reference = datasets.load_dataset_builder(path, cache_dir=str(tmp_path / "hf"))
    assert reference.config.data_files["train"] == [f"{path}/{name}" for name in train.split()]
    assert all(name in corpus.notes[-1] for name in f"{validation} {others}".split())
    assert read(prepare(train=path, validation=path).validation) == validation
    assert read(prepare(train={"path": path, "split": "train"}).train) == train


@pytest.mark.parametrize(
    ("train", "validation"),
    [("Train.jsonl", "TEST.jsonl"), ("web_dev_train.jsonl", "web_dev_test.jsonl")],
)
def test_names_that_mislead_datasets_still_keep_the_splits_apart(
    prepare, folder, read, train, validation
):
    path = folder(f"{train} {validation}", root="set [1]")
    corpus = prepare(train=path, validation=path)
    assert (read(corpus.train), read(corpus.validation)) == (train, validation)


def test_any_split_can_be_chosen(prepare, folder, read):
    path = folder(f"{SHARDS} data/extra-00000-of-00001.parquet")
    corpus = prepare(train={"path": path, "split": "extra"})
    assert read(corpus.train) == "data/extra-00000-of-00001.parquet"


def test_a_readme_decides_the_subsets_and_their_splits(prepare, folder, read):
    path = folder(CARD_FILES, CARD)
    easy = prepare(train=path, validation=path)
    assert (read(easy.train), read(easy.validation)) == ("z.jsonl more/test.jsonl", "a.jsonl")
    source = {"path": path, "subset": "hard"}
    hard = prepare(train=source, validation=source)
    assert (read(hard.train), read(hard.validation)) == ("hard/train.jsonl", "hard/dev.jsonl")
    folder("", CARD.replace("z.jsonl, ", ""))
    assert read(prepare(train=path).train) == "more/test.jsonl"


@pytest.mark.parametrize(
    ("names", "card", "message"),
    [
        ("test.jsonl", None, r"data\.train=.* no split named train.*Name the files"),
        ("rows.jsonl eval.jsonl", None, r"data\.train=.* no split named train.*Name the files"),
        ("train.jsonl", None, r"data\.validation=.* no split named .*validation_fraction"),
        ("a.jsonl b.jsonl", None, r"gives the files that data\.train takes"),
        ("train_test/train.jsonl train_test/test.jsonl", None, "have the same files"),
        (CARD_FILES, CARD.replace("  default: true\n", ""), r"subsets \['easy', 'hard'\]"),
        ("a.jsonl more/b.jsonl", CARD, r"README\.md lists z\.jsonl, which is missing"),
        ("a.jsonl", "---\nconfigs: [\n---\n", "cannot read `configs`"),
        ("config.json", None, r"holds only config\.json"),
    ],
)
def test_a_folder_without_the_split_is_refused(prepare, folder, names, card, message):
    path = folder(names, card)
    with pytest.raises(UserError, match=message):
        prepare(train=path, validation=path)


def test_a_folder_without_splits_gives_all_its_files_to_either_key(prepare, folder, read):
    path = folder("b.jsonl a/deep/c.jsonl .hidden/d.jsonl outputs/run/metrics.jsonl", "# Rows")
    Path(path, "linked").symlink_to(folder("e.jsonl", root="elsewhere"))
    Path(path, "loop").symlink_to(path)
    corpus = prepare(train=path, validation=folder("f.jsonl", root="train"))
    assert read(corpus.train) == "a/deep/c.jsonl b.jsonl e.jsonl"
    assert read(corpus.validation) == "f.jsonl"
    assert "not read: loop, outputs/run" in corpus.notes[1]
    folder("b2[1].jsonl")
    assert len(prepare(train=path).train) == 4


def test_a_file_or_a_glob_is_read_whatever_its_names(prepare, folder, read):
    path = folder("train.jsonl test.jsonl")
    assert read(prepare(train=f"{path}/test.jsonl").train) == "test.jsonl"
    assert read(prepare(train=f"{path}/*.jsonl").train) == "test.jsonl train.jsonl"
    assert read(prepare(train={"path": f"{path}/*", "split": "train"}).train) == "train.jsonl"


@pytest.mark.parametrize("pattern", ["", "/*.jsonl"])
def test_a_validation_file_among_the_training_files_is_left_out(prepare, folder, read, pattern):
    path = folder("a.jsonl held_out.jsonl")
    corpus = prepare(train=path + pattern, validation=f"{path}/held_out.jsonl")
    assert (read(corpus.train), read(corpus.validation)) == ("a.jsonl", "held_out.jsonl")
    assert "not trained on: held_out.jsonl" in corpus.notes[-1]


def test_a_saved_data_set_gives_each_key_its_split(prepare, tmp_path):
    splits = {"train": ROWS, "test": ROWS[:1], "extra": ROWS[1:]}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    saved.save_to_disk(path := tmp_path / "saved", num_shards={"train": 2})
    corpus = prepare(path, validation=str(path))
    assert corpus.train.fingerprint == prepare(ROWS).train.fingerprint
    assert len(corpus.validation) == 1 and "split `test`" in corpus.notes[1]
    assert len(prepare(train={"path": str(path), "split": "extra"}).train) == 2
    with pytest.raises(UserError, match=r"no split named dev.*extra"):
        prepare(train={"path": str(path), "split": "dev"})
    (path / "dataset_dict.json").unlink()  # As if each split had been saved on its own.
    assert prepare(path).train.fingerprint == corpus.train.fingerprint


def test_a_folder_and_a_glob_are_read_in_name_order(prepare, save, tmp_path):
    (parts := tmp_path / "parts").mkdir()
    save(json.dumps(ROWS[1:]), "parts/b.json"), save(ROWS[:1], "parts/a.jsonl")
    save("-", "parts/c.md")
    corpus = prepare(parts, validation=str(parts / "[ab].*"))
    whole = prepare(ROWS, "rows[1].jsonl").train
    assert corpus.train.fingerprint == corpus.validation.fingerprint == whole.fingerprint
    assert "a.jsonl, b.json" in corpus.notes[0] and "c.md" in corpus.notes[1]


def test_a_missing_file_names_its_key(prepare):
    with pytest.raises(UserError, match=r"data\.validation=absent/rows\.jsonl: no file matches"):
        prepare(ROWS, validation="absent/rows.jsonl")


def test_a_refusal_never_suggests_training_on_a_test_split(prepare, save, tmp_path):
    (tmp_path / "set/data").mkdir(parents=True)
    for split in ("test_sft", "train_sft"):
        save([{"text": split}], f"set/data/{split}-00000-of-00001.jsonl")
    with pytest.raises(UserError, match="split:train_sft"):
        prepare(tmp_path / "set")

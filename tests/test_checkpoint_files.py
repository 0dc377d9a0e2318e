"""Pruning and checking checkpoints touch nothing but the files that a run wrote."""

import json
import zlib

import pytest

from nemo_like.runtime.checkpoints import Checkpoints, RunState, find_damage


def save(checkpoints, step, keep=1, **fields):
    def write(folder):
        (folder / "tensors").write_text(str(step))
        return {}

    checkpoints.save(RunState("", "", "", {}, step=step, **fields), write, keep)


def test_pruning_spares_what_a_user_put_among_the_checkpoints(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 2)
    theirs = ["step-000002/notes.txt", "step-000001/notes.txt", "step-1/notes.txt"]
    for name in theirs:
        (checkpoints.root / name).parent.mkdir(exist_ok=True)
        (checkpoints.root / name).write_text("mine")
    save(checkpoints, 3)
    save(checkpoints, 4)
    assert [(checkpoints.root / name).read_text() for name in theirs] == ["mine"] * 3
    assert checkpoints.steps() == [1, 2, 4]


def test_pruning_spares_the_best_and_earlier_bests(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in range(5):
        save(checkpoints, step, best={"step": 2}, kept_steps=[0])
    assert checkpoints.steps() == [0, 2, 4]


def test_tidying_removes_only_what_a_killed_save_left(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 2)
    for name in (".step-000003.draft", ".step-notes", "damaged-step-000002"):
        (checkpoints.root / name).mkdir()
    checkpoints.tidy(1)
    names = sorted(path.name for path in checkpoints.root.iterdir())
    assert names == [".step-notes", "damaged-step-000002", "damaged-step-000002-2"]


@pytest.mark.parametrize("name", ["../../secret", "{}/secret", "link", "linked/secret"])
def test_a_manifest_cannot_name_a_file_outside_its_checkpoint(tmp_path, name):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 1)
    folder = checkpoints.folder(1)
    (tmp_path / "secret").write_bytes(b"key")
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "linked").symlink_to(tmp_path)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["crc32"][name.format(tmp_path)] = zlib.crc32(b"key")
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert "within the checkpoint" in str(find_damage(folder))

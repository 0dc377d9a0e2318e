"""The Dockerfile, built and run with buildah, which needs no daemon, and run by SLURM."""

import ast
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from tests.cluster import gated
from tests.cluster.programs import TIMEOUT_S, require, run
from tests.cluster.slurm import two_nodes
from tests.harness import wait_until

USER = 1000
OUTPUTS = "/workspace/outputs"
SHORT = "model=tiny", "trainer.batch_size=2", "trainer.max_steps=2"
_MOUNT_SHM = 'mount -t tmpfs -o "size=$0" tmpfs /dev/shm && exec "$@"'


def pip_volumes(folder):
    """Options that give a build this machine's pip settings, and the files that they name."""
    listed = run(sys.executable, "-m", "pip", "config", "list").splitlines()
    settings, shared = {}, set()
    for section in ("global.", "install.", ":env:."):  # The weakest first.
        for line in listed:
            if line.startswith(section):
                key, value = line.removeprefix(section).split("=", 1)
                settings[key] = ast.literal_eval(value)
    lines = ["[global]"]
    for key, value in settings.items():
        if key in ("cache-dir", "log", "user"):
            continue
        words = []
        for word in value.split():
            scheme = "file://" if word.startswith("file://") else ""
            path = Path(word.removeprefix(scheme))
            if path.is_absolute() and path.exists():
                # An index links to files beside it.
                shared.add(path.parent if key.endswith("index-url") else path)
                word = f"{scheme}/host{path}"
            words.append(word)
        lines.append(f"{key} = {' '.join(words)}")
    (folder / "pip.conf").write_text("\n".join(lines))
    volumes = [f"{folder}/pip.conf:/etc/pip.conf", *(f"{p}:/host{p}" for p in sorted(shared))]
    return [f"--volume={volume}:ro" for volume in volumes]


class Image:
    def __init__(self, folder, context):
        self._folder, self.context = folder, context
        self._buildah = "buildah", f"--root={folder}/storage", f"--runroot={folder}/run"

    def buildah(self, *arguments):
        return run(*self._buildah, *arguments).strip()

    def make_base(self):
        """A bare Debian, as the default base would need a registry."""
        archive, apt_conf = self._folder / "base.tar", self._folder / "apt.conf"
        # It reaches Debian's archive the way this machine does.
        settings = run("apt-config", "dump", "--no-empty", "Acquire").splitlines()
        settings = [line for line in settings if not line.startswith("Acquire::IndexTargets")]
        apt_conf.write_text("\n".join([*settings, 'Acquire::Retries "5";', ""]))
        run("mmdebstrap", "--variant=apt", f"--aptopt={apt_conf}", "bookworm", archive)
        container = self.buildah("from", "scratch")
        self.buildah("add", container, archive, "/")
        self.buildah("config", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", container)
        self.buildah("commit", "--rm", container, "base")

    def build(self, name):
        options = "--isolation=chroot", "--pull-never", "--format=docker", "--layers"
        options += "--build-arg=BASE=localhost/base", f"--tag={name}", *pip_volumes(self._folder)
        self.buildah("build", *options, self.context)

    def inspect(self, name="trainer"):
        return json.loads(self.buildah("inspect", "--type=image", name))["OCIv1"]

    def container(self):
        return self.buildah("from", "--pull-never", "trainer")

    def command(self, folder, *overrides, options=(), shm="1g"):
        """What `docker run` would do, with `folder` as the volume for runs."""
        folder.chmod(0o777)
        # Under chroot the container gets the /dev/shm that buildah itself sees.
        own_shm = "unshare", "--mount", "sh", "-c", _MOUNT_SHM, shm
        options = "--isolation=chroot", f"--volume={folder}:{OUTPUTS}", *options, self.container()
        entrypoint = self.inspect()["config"]["Entrypoint"]
        return [*own_shm, *self._buildah, "run", *options, "--", *entrypoint, *overrides]


@pytest.fixture(scope="module")
def image(checkout, tmp_path_factory):
    require("buildah", "mmdebstrap")
    folder = tmp_path_factory.mktemp("image")
    image = Image(folder, checkout)
    (checkout / "secret.env").write_text("WANDB_API_KEY=0")
    try:
        image.make_base()
        image.build("trainer")
        yield image
    finally:
        image.buildah("rm", "--all")
        image.buildah("rmi", "--all", "--force")


@contextmanager
def started(command, log):
    with log.open("w") as file:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                member.kill()


def output_of(command, log):
    with started(command, log) as process:
        assert process.wait(TIMEOUT_S) == 0, log.read_text()
    return log.read_text()


def test_image_saves_on_sigterm_and_resumes_as_its_own_user(image, tmp_path):
    gated.set_up(tmp_path)
    overrides = [*gated.OVERRIDES, "run_dir='lr=1, b'"]
    run_dir, log = tmp_path / "lr=1, b", tmp_path / "log"
    options = [f"--workingdir={OUTPUTS}"]
    with started(image.command(tmp_path, *overrides, options=options), log) as process:
        wait_until(lambda: gated.all_ranks_are("held", tmp_path, 1) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        # `docker stop` signals only the container's first process.
        family = process.children(recursive=True)
        next(child for child in family if child.name() == "nemo-like").terminate()
        assert process.wait(TIMEOUT_S) == 0, log.read_text()
    assert gated.arguments(tmp_path, 0) == overrides
    assert gated.steps(run_dir) == [1]

    gated.release(tmp_path)
    output = output_of(image.command(tmp_path, *overrides, options=options), log)
    assert "step 1/" not in output and "--shm-size" not in output
    assert gated.steps(run_dir) == list(range(1, gated.STEPS + 1))
    assert (run_dir / "hf" / "config.json").stat().st_uid == USER


def test_image_runs_as_any_user_and_warns_of_dockers_small_shm(image, tmp_path):
    options = ["--user=4321:4321"]
    command = image.command(tmp_path, *SHORT, "parallel.dp=2", options=options, shm="64m")
    assert "--shm-size" in output_of(command, tmp_path / "log")
    (run_dir,) = (path for path in tmp_path.iterdir() if path.is_dir())
    assert gated.steps(run_dir) == [1, 2]
    assert run_dir.stat().st_uid == 4321


def test_volumes_hold_the_caches_and_runs_and_stray_files_stay_out(image):
    config = image.inspect()["config"]
    home = dict(item.split("=", 1) for item in config["Env"])["HOME"]
    assert set(config["Volumes"]) == {f"{home}/.cache", OUTPUTS}
    copied = os.listdir(Path(image.buildah("mount", image.container()), "opt", "nemo-like"))
    assert "nemo_like" in copied and "secret.env" not in copied


def test_the_image_can_build_what_triton_needs(image):
    check = "echo '#include <Python.h>' | gcc $(python3-config --includes) -E -x c -"
    run_in = "run", "--isolation=chroot", image.container(), "--"
    assert "PyObject" in image.buildah(*run_in, "sh", "-c", check)


def test_the_image_has_the_extras(image):
    check = "import alembic, mlflow, peft, tensorboard; print(peft.__version__)"
    run_in = "run", "--isolation=chroot", "--env=MLFLOW_DISABLE_TELEMETRY=true", image.container()
    assert version("peft") in image.buildah(*run_in, "--", "python", "-c", check)


def test_change_to_the_code_keeps_the_dependency_layer(image):
    (image.context / "nemo_like" / "added.py").touch()
    image.build("changed")
    before, after = (image.inspect(name)["rootfs"]["diff_ids"] for name in ("trainer", "changed"))
    kept = sum(old == new for old, new in zip(before, after, strict=True))
    history = [step for step in image.inspect()["history"] if not step.get("empty_layer")]
    assert kept < len(before)
    assert "--requirement" in history[kept - 1]["created_by"]


def test_slurm_job_in_apptainer_requeues_and_finishes(image, tmp_path):
    require("apptainer")
    gated.set_up(tmp_path)
    env = {
        "NEMO_LIKE_APPTAINER": image.buildah("mount", image.container()),
        # A bare root folder lacks the image's PATH, which a converted image keeps.
        "APPTAINERENV_PATH": "/opt/venv/bin:/usr/bin:/bin",
        "APPTAINER_NO_PRIVS": "1",  # As for a cluster's users, who are not root.
        "PATH": f"{Path(shutil.which('apptainer')).parent}:/usr/bin:/bin",
    }
    with two_nodes() as cluster:
        job = cluster.submit(tmp_path, "--nodes=2", *gated.OVERRIDES, "cache_dir=cache", env=env)
        job.wait_until(lambda: gated.all_ranks_are("held", tmp_path, 2))
        cluster.run("scancel", "--signal=USR1", job.id)
        job.wait_until(lambda: "Saved step 1" in job.log)
        gated.release(tmp_path)
        job.finish("COMPLETED", restarts=1)
    assert gated.arguments(tmp_path, 1)[1:-1] == gated.OVERRIDES
    assert gated.steps(job.run_dir) == list(range(1, gated.STEPS + 1))

"""The bundle for a GPU host, built from the real wheels."""

import sys
import tarfile
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.cluster.programs import run

HOST = {"python_version": "3.12", "python_full_version": "3.12.3", "extra": ""}


@pytest.fixture(scope="module")
def bundle(checkout, tmp_path_factory):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message=Start"]):
        run("git", *command, cwd=checkout)
    run(sys.executable, "scripts/gpu_host/make_bundle.py", cwd=checkout)
    folder = tmp_path_factory.mktemp("unpacked")
    with tarfile.open(checkout / "dist/gpu-bundle.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "gpu-bundle"


def test_the_bundle_and_the_host_meet_every_requirement(bundle):
    wheels = list(metadata.distributions(path=[str(path) for path in bundle.glob("wheels/*.whl")]))
    versions = {canonicalize_name(wheel.name): wheel.version for wheel in wheels}
    assert {"megatron-core", "antlr4-python3-runtime", "trl"} <= versions.keys()
    for line in (bundle / "scripts/gpu_host/host-packages.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            name, _, version = line.partition("==")
            versions[name] = version

    required = tomllib.loads((bundle / "pyproject.toml").read_text())["project"]["dependencies"]
    for wheel in wheels:
        required += wheel.requires or []
    for needed in map(Requirement, required):
        if needed.marker is None or needed.marker.evaluate(HOST):
            name = canonicalize_name(needed.name)
            assert name in versions, f"Add {name} to scripts/gpu_host/bundled-packages.txt."
            assert not versions[name] or needed.specifier.contains(versions[name], True), needed


def test_the_bundle_holds_the_project_without_its_history(bundle, checkout):
    commit = run("git", "rev-parse", "--short", "HEAD", cwd=checkout).strip()
    assert (bundle / "COMMIT").read_text() == commit
    for name in ("train.py", "conf/config.yaml", "tests/conftest.py", "benchmarks/gpu.py"):
        assert (bundle / name).read_bytes() == (checkout / name).read_bytes()
    assert not (bundle / ".git").exists()

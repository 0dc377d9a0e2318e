import os

import pytest
import torch

from tests import calling_model, harness, reference
from tests.simulated_gpu import state

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
for name in [name for name in os.environ if name.startswith("SLURM_")]:
    del os.environ[name]  # Inside a job with GPUs, the tests' CPU runs would be refused.
torch.set_num_threads(1)  # Tests run side by side.

# Three steps of six, the last one short.
LENGTHS = [7, 3, 5, 41, 18, 2, 30, 29, 4, 11, 60, 9, 13, 2, 47, 22]


def pytest_addoption(parser):
    parser.addoption(
        "--set",
        action="append",
        default=[],
        help="an override for every job that builds on `base`, such as optim.offload=true",
    )


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def simulated():
    if not state.device.installed:
        pytest.skip("needs the simulated device")


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture(params=DEVICES)
def forked_device(request):
    """For a test that changes the product first. A real GPU's ranks would not inherit that."""
    if request.param == "cuda":
        request.getfixturevalue("simulated")
    return request.param


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return reference.make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    return calling_model.make(tmp_path_factory.mktemp("caller"))


@pytest.fixture(scope="session")
def rows():
    return reference.make_rows(LENGTHS)


@pytest.fixture(scope="session")
def base(model_dir, rows, tmp_path_factory, pytestconfig):
    """Overrides for three fp32 steps of the test model, in several microbatches each."""
    data = harness.write_jsonl(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)
    return [
        f"model.name={model_dir}",
        f"data.train={data}",
        "data.shuffle=false",
        "precision=fp32",
        "trainer.batch_size=6",
        "packing.max_tokens=64",
        "optim.lr=1e-3",
        "logger=none",
        "run_dir=run",
        *pytestconfig.getoption("--set"),
    ]


@pytest.fixture
def start(base, tmp_path):
    def start(*overrides, **options):
        return harness.start(tmp_path, *base, *overrides, **options)

    return start


@pytest.fixture
def train(start):
    def train(*overrides, status=0, **options):
        return start(*overrides, **options).finish(status)

    return train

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
# Likewise, as the lengths of each pair's prompt, chosen reply and rejected reply.
PAIR_LENGTHS = [(1, 1, 1), (9, 3, 14), (20, 11, 2), (4, 4, 4), (2, 25, 7), (13, 1, 6), (7, 8, 9)]
PAIR_LENGTHS += [(30, 2, 3), (3, 17, 18), (5, 6, 1), (1, 12, 5), (16, 9, 9), (6, 2, 21), (8, 5, 3)]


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
def pairs():
    """One has replies that begin alike, and one a reply that is the start of the other."""
    pairs = reference.make_pairs(PAIR_LENGTHS)
    pairs[6]["rejected_ids"][:5] = pairs[6]["chosen_ids"][:5]
    pairs[8]["rejected_ids"][:17] = pairs[8]["chosen_ids"]
    return pairs


@pytest.fixture(scope="session")
def dpo(pairs, tmp_path_factory):
    """Overrides that turn `base` into DPO."""
    data = harness.write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", pairs)
    return ["algorithm=dpo", f"data.train={data}", "packing.max_tokens=80"]


@pytest.fixture(scope="session")
def teacher_dir(tmp_path_factory):
    """Of another family, width and depth than `model_dir`."""
    sizes = {"hidden_size": 48, "num_hidden_layers": 4, "tie_word_embeddings": False}
    return reference.make_model(tmp_path_factory.mktemp("teacher"), "qwen3", seed=1, **sizes)


@pytest.fixture(scope="session")
def distill(teacher_dir):
    """Overrides that turn `base` into distillation."""
    return ["algorithm=distill", f"algorithm.teacher={teacher_dir}"]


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

import os
from pathlib import Path

import psutil
import pytest

from tests.servers.running import PROGRAM
from tests.test_grpo import grpo  # noqa: F401


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.sglang)


@pytest.fixture(scope="session", autouse=True)
def _only_loopback():
    """SGLang looks for its own address, and listens on every network that it finds."""
    networks = [name for name, stats in psutil.net_if_stats().items() if stats.isup]
    assert networks == ["lo"] and PROGRAM.exists(), "Run these tests with `make test-sglang`."
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

"""`pytest -p tests.simulated_gpu.plugin -m gpu` runs the GPU tests on the simulated device.

Every job that ends well is also replayed, and a deadlock fails its test.
"""

import tests.preload  # noqa: F401, I001

import tempfile
from pathlib import Path

import pytest

from tests import harness, simulated_gpu
from tests.simulated_gpu import modes, replay, state


class ReplayedLaunch(harness.Launch):
    def __init__(self, target, overrides, cwd, env=None):
        self._traces = tempfile.TemporaryDirectory()
        env = {**(env or {}), state.TRACE_FOLDER: self._traces.name}
        super().__init__(target, overrides, cwd, env)

    @property
    def traces(self):
        return state.read_traces(Path(self._traces.name))

    def finish(self, status=0):
        super().finish(status)
        if status == 0 and (problem := replay.find_deadlock(self.traces)):
            pytest.fail(problem)
        return self


simulated_gpu.install()
harness.cut_finely()
harness.Launch = ReplayedLaunch
harness.context.set_forkserver_preload([__name__])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not item.get_closest_marker("in_process"):
        return (yield)
    with modes.active():
        return (yield)

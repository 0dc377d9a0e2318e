"""The decoding schedule must not deadlock under NCCL, whatever phase each batch's burst is in."""

from itertools import count
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.engine.decoding import pipelining
from tests.simulated_gpu.replay import find_deadlock

REPLIES = np.zeros(3, np.int32)


class RecordedDist:
    """Stands in for `torch.distributed`, and writes the events that the replay reads."""

    def __init__(self, pp):
        self.events, self._ranks, self._numbers = [], list(range(pp)), count()
        self.irecv = "recv"

    def note(self, op, **details):
        self.events.append({"op": op, "id": next(self._numbers), "at": len(self.events), **details})
        return self.events[-1]["id"]

    def _post(self, op, tensor, peer, batch=None, tag=None):
        size = f"{tensor.numel()} {tensor.dtype}"
        where = {"group": "pp", "ranks": self._ranks, "peer": peer, "nccl": batch is not None}
        number = self.note(op, tag=tag, batch=batch, sizes=[size], **where)
        return SimpleNamespace(wait=lambda: self.note("wait", id=number))

    def isend(self, tensor, group, group_dst, tag):
        return self._post("send", tensor, group_dst, tag=tag)

    def recv(self, tensor, group, group_src, tag):
        self._post("recv", tensor.zero_(), group_src, tag=tag).wait()
        tensor[-1] = len(REPLIES)  # Every report announces some.

    def P2POp(self, function, tensor, group, group_peer):
        return "recv" if function == self.irecv else "send", tensor, group_peer

    def batch_isend_irecv(self, operations):
        batch = next(self._numbers)
        return [self._post(*operation, batch=batch) for operation in operations]

    def connect_ring(self, rank):
        """As `topology.connect` does."""
        for first in self._ranks:
            pair = first, (first + 1) % len(self._ranks)
            for sender in pair if rank in pair else ():
                op = "send" if sender == rank else "recv"
                self.batch_isend_irecv([(op, torch.zeros(1), sum(pair) - rank)])[0].wait()


class ScriptedBatch:
    def __init__(self, rows, burst_lengths):
        self._rows, self._lengths = rows, list(burst_lengths)

    def absorb(self, burst, sampled, routing):
        pass

    def next_burst(self):
        """One of length 0 waits for replies."""
        self.has_work = bool(self._lengths)
        length = self._lengths.pop(0) if self._lengths else 0
        passes, sequences = [None] * max(length, 1), [None] * self._rows if length else []
        input_ids = torch.zeros(self._rows, dtype=torch.int64)
        return pipelining.Burst(sequences, input_ids, passes, passes, None)


def trace_of(rank, vpp, scripts, layers_wait, records_routing):
    pp = len(scripts)
    dist = RecordedDist(pp)
    dist.connect_ring(rank)
    alone = SimpleNamespace(size=lambda: 1)
    own = SimpleNamespace(rank=lambda: rank, size=lambda: pp)
    topology = SimpleNamespace(pp=own, tp=alone, ep=alone, sequence_shards=1)
    config = SimpleNamespace(hidden_size=2, params_dtype=torch.float32)
    stages = []
    for index in range(rank, pp * vpp, pp):
        ends = {"pre_process": index == 0, "post_process": index == pp * vpp - 1}
        stages.append(SimpleNamespace(topology=topology, config=config, **ends))

    class Pipeline(pipelining.DecodingPipeline):
        def _compute(self, stage, burst, inputs, positions):
            if layers_wait:
                dist.note("sync")
            return [torch.zeros(len(inputs), 1, 2)]

        def _sample(self, stage, hidden, draws):
            return torch.zeros(len(hidden), 3, dtype=torch.float64)

        def _routing(self, done):
            if records_routing:  # Every stage then waits for its own device.
                dist.note("sync")

        def _report(self, batch, done):
            if not done.is_idle:
                dist.note("sync")
            super()._report(batch, done)

    with mock.patch.object(pipelining, "dist", dist):
        batches = [ScriptedBatch(rows, script) for rows, script in enumerate(scripts, 1)]
        relay = mock.Mock(take_arrived=lambda batch: REPLIES)
        Pipeline(stages, None, None, relay).run(batches)
    dist.note("sync")
    return dist.events


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.integers(0, 4), max_size=4), min_size=2, max_size=5),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
)
def test_bursts_of_any_lengths_cannot_deadlock(scripts, vpp, layers_wait, records_routing):
    traces = {
        rank: trace_of(rank, vpp, scripts, layers_wait, records_routing)
        for rank in range(len(scripts))
    }
    assert not find_deadlock(traces)

"""The `Sampler` that asks inference servers.

One rank of each DP x CP replica asks for that replica's share of the prompts, and hands the tokens
to the replica's other ranks. So, as with the built-in sampler, no rank holds the whole rollout.
Sampling needs only the host, and can run in a thread beside training.
"""

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nemo_like import heartbeat
from nemo_like.collectives import from_all_ranks, own_rank, receive_object, send_object
from nemo_like.engine.decoding.trajectories import Finished, share_trajectories
from nemo_like.engine.model import MegatronModel
from nemo_like.errors import RunError
from nemo_like.interfaces import Episodes, Request, Sampling
from nemo_like.metrics import Metrics
from nemo_like.sample import Sample, Trajectory
from nemo_like.servers.completions import as_finished, checked_completions
from nemo_like.servers.episodes import ServerEpisode, play_group
from nemo_like.servers.fleet import Fleet
from nemo_like.servers.kinds import Completion, Server
from nemo_like.servers.pool import Work
from nemo_like.servers.updates import WeightUpdates


@dataclass(frozen=True)
class _ReplicaRank:
    replica: int
    asks: bool
    layers: list[int]  # Those that the rank holds.


@dataclass(frozen=True)
class _Answer:
    url: str
    request: Request
    completions: list[Completion]


class ServerSampler:
    """See `nemo_like.interfaces.Sampler`. `update_weights` must be called first."""

    def __init__(self, fleet: Fleet, policy: MegatronModel, probe: Sample) -> None:
        self._fleet = fleet
        self._pool = fleet.pool
        self._policy = policy
        self._model = policy.setup.source.architecture
        self._probe = probe
        self._updates: WeightUpdates | None = None
        self._version: int | None = None
        self._job_label = from_all_ranks(secrets.token_hex(4))[0]
        topology = policy.topology
        own = _ReplicaRank(topology.replicas.rank(), topology.leads_weights, policy.layers)
        self._peers: dict[int, _ReplicaRank] = {}  # This replica's ranks, this one included.
        for rank, other in enumerate(from_all_ranks(own)):
            if other.replica == own.replica:
                self._peers[rank] = other
        self._idle = _IdleClock()
        self._update_s = 0.0
        self._probe_gap = 0.0

    def update_weights(self, version: int) -> None:
        """No `sample` may be running."""
        if version == self._version:
            return
        if self._updates is None:
            facts = self._fleet.connect()
            config = self._fleet.config
            self._updates = WeightUpdates(config, self._pool, facts, self._policy, self._probe)
            if config.urls:
                self._fleet.on_close(self._updates.close)
            self._idle.take_seconds()  # A server that is loading is not idle.
        started = time.perf_counter()
        self._version = version
        self._probe_gap = self._updates.send(self._label)
        self._update_s += time.perf_counter() - started

    def sample(
        self,
        requests: Sequence[Request],
        count: int,
        sampling: Sampling,
        episodes: Episodes | None = None,
    ) -> list[list[Trajectory]]:
        assert self._version is not None
        reports_routing = sampling.reports_routing and self._fleet.reports_routing
        sampling = replace(sampling, reports_routing=reports_routing)
        topology = self._policy.topology
        share = {}
        if topology.leads_weights:
            # A run of prompts, since the pool deals them out by their numbers too.
            shares = np.array_split(range(len(requests)), topology.replicas.size())
            for index in shares[topology.replicas.rank()].tolist():
                share[index] = requests[index]
        if episodes is not None:
            share = episodes.begin(share)
        works = {}
        for index, request in share.items():
            works[index] = self._work(index, request, count, sampling, episodes)
        with self._idle.paused():
            answers = self._pool.share_out(works)
            self._pool.agree(stops_for_signal=heartbeat.is_interruptible())
        self._require_own_weights(answers)
        finished = self._hand_to_replica(answers)
        columns = self._policy.routing_columns if reports_routing else 0
        return share_trajectories(finished, share, topology, self._version, columns)

    def take_metrics(self) -> Metrics:
        """The times are those since the last call."""
        update_s, self._update_s = self._update_s, 0.0
        return {
            "rollout/servers": len(self._pool.live),
            "rollout/probe_gap": self._probe_gap,
            "time/weight_update_s": update_s,
            "time/sampler_idle_s": self._idle.take_seconds(),
        }

    @property
    def _label(self) -> str:
        return f"{self._job_label}-{self._version}"

    def _work(
        self,
        index: int,
        request: Request,
        count: int,
        sampling: Sampling,
        episodes: Episodes | None,
    ) -> Work[_Answer]:
        """What a server has to do for one request. If it fails, another server is given this."""
        complete = partial(checked_completions, self._model, request.prompt, count, sampling)
        if episodes is not None:
            group = []
            for member in range(count):
                prompt = request.prompt_of(member)
                group.append(
                    ServerEpisode((index, member), prompt, episodes, self._model, sampling)
                )
            complete = partial(play_group, group)

        async def work(server: Server) -> _Answer:
            return _Answer(server.url, request, await complete(server))

        return work

    def _require_own_weights(self, answers: dict[int, _Answer]) -> None:
        strangers = set()
        for answer in answers.values():
            if any(one.weights_label != self._label for one in answer.completions):
                strangers.add(answer.url)
        if urls := sorted(set().union(*from_all_ranks(strangers))):
            raise RunError(
                f"The rollout server {urls[0]} has sampled with weights that this job did not send "
                "it. It was restarted, or another job is using it."
            )

    def _hand_to_replica(self, answers: dict[int, _Answer]) -> Finished:
        asker = next(rank for rank, peer in self._peers.items() if peer.asks)
        if asker != own_rank():
            return receive_object(asker)
        for rank, peer in self._peers.items():
            if rank != asker:
                send_object(self._finished(answers, peer.layers), rank)
        return self._finished(answers, self._policy.layers)

    def _finished(self, answers: dict[int, _Answer], layers: list[int]) -> Finished:
        finished = {}
        for index, answer in answers.items():
            for member, one in enumerate(answer.completions):
                prompt = answer.request.prompt_of(member)
                finished[index, member] = as_finished(self._model, prompt, one, layers)
        return finished


class _IdleClock:
    """Counts the time in which the servers have nothing to sample. Two threads use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds = 0.0
        self._idle_since: float | None = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._lock:
            self._add_up()
            self._idle_since = None
        try:
            yield
        finally:
            self._idle_since = time.perf_counter()

    def take_seconds(self) -> float:
        with self._lock:
            self._add_up()
            seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _add_up(self) -> None:
        if self._idle_since is not None:
            now = time.perf_counter()
            self._seconds += now - self._idle_since
            self._idle_since = now

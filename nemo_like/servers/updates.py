"""Sending the trainer's weights to the servers, and checking that they have arrived.

All ranks put each bucket together on rank 0, which alone talks to the servers here.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import torch

from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.config.sampler import SamplerConfig
from nemo_like.engine.model import MegatronModel
from nemo_like.engine.state.whole_weights import WholeWeights
from nemo_like.errors import Diverged, RunError
from nemo_like.sample import Sample
from nemo_like.servers.channel import Bucket, WeightChannel
from nemo_like.servers.kinds import ServerFacts
from nemo_like.servers.pool import ServerPool, T, Work
from nemo_like.servers.probe import Logprobs, ProbeHistory, default_tolerance, mean_gap

_LEAVING_S = 5


class WeightUpdates:
    """All ranks call each method."""

    def __init__(
        self,
        config: SamplerConfig,
        pool: ServerPool,
        facts: Mapping[str, ServerFacts],
        policy: MegatronModel,
        probe: Sample,
    ) -> None:
        self._config = config
        self._pool = pool
        self._policy = policy
        self._probe = probe
        setup = policy.setup
        self._weights = WholeWeights(
            setup.source, setup.lora, policy.parameter_mappings, policy.topology
        )
        self._channels: dict[str, WeightChannel] = {}  # These two are by URL, and on rank 0.
        self._histories: dict[str, ProbeHistory] = {}
        for server in pool.live if own_rank() == 0 else []:
            of_server = facts[server.url]
            device = policy.topology.device
            self._channels[server.url] = WeightChannel(server, of_server, device, config)
            tolerance = config.logprob_tolerance
            if tolerance is None:
                tolerance = default_tolerance(of_server.is_fp32 and setup.dtype == torch.float32)
            self._histories[server.url] = ProbeHistory(tolerance)
        self._has_sent = False

    def send(self, label: str) -> float:
        """Returns the largest of the servers' mean gaps to the trainer's logprobs."""
        expected = self._trainer_logprobs()
        if not self._has_sent:  # NCCL is about to need memory that torch's cache may have taken.
            torch.cuda.empty_cache()
        # A running server may have any weights at first, so even under LoRA it gets them all once.
        buckets = self._weights.buckets(self._config.bucket_gb * 2**30, only_trained=self._has_sent)
        for number, tensors in enumerate(buckets):
            self._send_bucket(Bucket(tensors), label, is_first=number == 0)
        self._ask_each(lambda server: server.end_update())
        self._has_sent = True
        return self._check(expected)

    def close(self) -> None:
        for channel in self._channels.values():
            with suppress(TimeoutError):
                asyncio.run(asyncio.wait_for(channel.leave(), _LEAVING_S))

    def _ask_each(self, work: Work[T]) -> dict[str, T]:
        answers = self._pool.ask_each(work) if own_rank() == 0 else {}
        for url in self._channels.keys() - answers.keys():
            self._channels.pop(url).abort()
        self._pool.agree()
        return answers

    def _send_bucket(self, bucket: Bucket, label: str, is_first: bool) -> None:
        self._ask_each(lambda server: self._channels[server.url].send(bucket, label, is_first))

    def _trainer_logprobs(self) -> Logprobs:
        """This also waits until the last update has reached every replica's weights."""
        held = from_all_ranks(self._policy.logprobs([self._probe]).held)
        logprobs = next(share[0] for share in held if share)
        if not np.isfinite(logprobs).all():
            raise Diverged("The model's logits are not finite: it has diverged. Lower optim.lr.")
        return logprobs

    def _check(self, expected: Logprobs) -> float:
        answers = self._ask_each(lambda server: server.logprobs(self._probe.input_ids))
        objections = []
        largest_gap = 0.0
        for url, logprobs in answers.items():
            largest_gap = max(largest_gap, mean_gap(logprobs, expected))
            if objection := self._histories[url].objection(logprobs, expected):
                objections.append(f"{url} does not have the trainer's weights: {objection}.")
        objections, largest_gap = from_all_ranks((objections, largest_gap))[0]
        if objections:
            raise RunError(
                f"After an update, the rollout server {objections[0]} Check that it runs "
                "model.name without quantisation, and serves no other job. rollout=native needs "
                "no updates."
            )
        return largest_gap

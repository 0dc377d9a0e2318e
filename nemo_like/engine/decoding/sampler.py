"""The built-in `Sampler`. It needs no set-up, because it decodes from the policy's own weights.

Each of the model's DP x CP replicas decodes a share of the prompts and keeps the tokens.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import product

import torch
from transformers import PreTrainedTokenizerBase

from nemo_like.collectives import from_all_ranks
from nemo_like.engine.cpu.matmul import constant_weights
from nemo_like.engine.decoding.batching import DecodingBatch
from nemo_like.engine.decoding.budget import cache_budget
from nemo_like.engine.decoding.bursts import BurstShapes
from nemo_like.engine.decoding.graphs import Graphs
from nemo_like.engine.decoding.kv_cache import KVCache
from nemo_like.engine.decoding.pipelining import DecodingPipeline
from nemo_like.engine.decoding.replies import ReplyRelay, begin_episodes
from nemo_like.engine.decoding.sampling import sampling_bytes
from nemo_like.engine.decoding.sequences import Limits, StopFinder
from nemo_like.engine.decoding.trajectories import Finished, share_trajectories
from nemo_like.engine.interruption import raise_if_interrupted
from nemo_like.engine.model import MegatronModel
from nemo_like.interfaces import Episodes, Request, Sampling
from nemo_like.planning.decoding import SHARE_OF_FREE_MEMORY, USUAL_CACHE_BYTES, CacheSize
from nemo_like.planning.packing import Packing
from nemo_like.sample import Trajectory

# A completion that stops inside a burst keeps its row until the burst ends.
_PASSES_IN_A_BURST = 16


class NativeSampler:
    """See `nemo_like.interfaces.Sampler`."""

    def __init__(
        self, model: MegatronModel, kv_cache_bytes: int | None, cuda_graphs: bool = True
    ) -> None:
        self._model = model
        self._topology = model.topology
        self._kv_cache_bytes = kv_cache_bytes
        self._cuda_graphs = cuda_graphs
        self._weights_version = 0
        self._graphs = Graphs()

    def update_weights(self, version: int) -> None:
        """There is nothing to send, as the trainer updates these very weights."""
        self._weights_version = version

    def sample(
        self,
        requests: Sequence[Request],
        count: int,
        sampling: Sampling,
        episodes: Episodes | None = None,
    ) -> list[list[Trajectory]]:
        if not self._model.setup.source.architecture.routed_layers:
            sampling = replace(sampling, reports_routing=False)
        replicas = self._topology.replicas
        share = dict(list(enumerate(requests))[replicas.rank() :: replicas.size()])
        if episodes is not None:
            share = begin_episodes(episodes, share, self._topology)
        # A short prompt may leave more room than a long one. The cache is sized for the most.
        shortest = min((len(request.prompt) for request in share.values()), default=0)
        sampling = replace(sampling, max_new_tokens=sampling.room_after(shortest))
        # There is one batch for each pipeline stage, so that none stands idle.
        pp = self._topology.pp.size()
        parts = [dict(list(share.items())[first::pp]) for first in range(pp)]
        sizes, cache_bytes = self._cache_sizes(parts, count, sampling)
        finished = self._decode(parts, sizes, count, sampling, episodes)
        if cache_bytes > USUAL_CACHE_BYTES:
            torch.cuda.empty_cache()  # A reward model in another process may need that memory next.
        raise_if_interrupted()
        columns = self._model.routing_columns if sampling.reports_routing else 0
        return share_trajectories(finished, share, self._topology, self._weights_version, columns)

    def _cache_sizes(
        self, parts: Sequence[dict[int, Request]], count: int, sampling: Sampling
    ) -> tuple[list[CacheSize], int]:
        """A size for each part of this replica's requests, and their bytes on this rank."""
        setup = self._model.setup
        rows = count * max(map(len, parts))
        budget = cache_budget(
            self._cache_bytes(rows, sampling),
            setup.source.architecture,
            setup.parallel,
            setup.dtype.itemsize,
        )
        sizes = []
        for requests in parts:
            lengths, group = [len(request.prompt) for request in requests.values()], count
            if any(request.endings for request in requests.values()):
                members = product(requests.values(), range(count))
                lengths, group = [len(request.prompt_of(member)) for request, member in members], 1
            sizes.append(budget.fit(lengths, group, sampling.max_new_tokens))
        cost = budget.rank_costs[self._topology.pp.rank()]
        return sizes, sum(size.bytes_at(cost) for size in sizes)

    @torch.no_grad()
    def _decode(
        self,
        parts: Sequence[dict[int, Request]],
        sizes: Sequence[CacheSize],
        count: int,
        sampling: Sampling,
        episodes: Episodes | None,
    ) -> Finished:
        self._model.prepare_inference()
        stages = self._model.stages
        rope_switch = stages[0].architecture.rope_switch
        has_turns = episodes is not None
        limits = Limits(
            sampling.max_new_tokens,
            self._stop_finder(sampling),
            rope_switch,
            has_turns,
            sampling.max_length,
        )
        shapes = self._shapes
        if has_turns and self._has_mixers:  # Passes after a turn's end would spoil its states.
            shapes = replace(shapes, passes=1)
        relay = ReplyRelay(episodes if self._topology.leads_weights else None)
        batches = []
        for requests, size in zip(parts, sizes, strict=True):
            cache = KVCache(size, self._topology.device)
            batches.append(DecodingBatch(requests, count, limits, shapes, cache))
        weights = [weight for stage in stages for weight in stage.parameters()]
        # The embedding comes last: it may never be multiplied.
        with constant_weights(reversed(weights)), closing(self._graphs):
            DecodingPipeline(stages, sampling, self._graphs, relay).run(batches)
        finished: Finished = {}
        for batch in batches:
            finished |= batch.finished
        return finished

    def _cache_bytes(self, rows: int, sampling: Sampling) -> int:
        """All ranks take the same, because those of a replica must agree on every burst."""
        if self._kv_cache_bytes is not None:
            return self._kv_cache_bytes
        if self._topology.device.type != "cuda":
            return USUAL_CACHE_BYTES
        free = torch.cuda.mem_get_info()[0]
        free += torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if self._topology.has_last_stage:
            vocab = self._model.stages[0].architecture.vocab
            free -= sampling_bytes(rows, vocab, sampling.top_p < 1 and not sampling.top_k)
        return min(from_all_ranks(max(int(SHARE_OF_FREE_MEMORY * free), 0)))

    @cached_property
    def _has_mixers(self) -> bool:
        model = self._model.setup.source.architecture
        return any(model.layer_sizes(index).state_values for index in range(model.layers))

    @cached_property
    def _shapes(self) -> BurstShapes:
        topology = self._topology
        packing = Packing(
            self._model.scheduler.planner.packing.max_tokens, topology.sequence_shards
        )
        # A CPU has no queue to keep full. Under EP the host waits in every layer of experts anyway.
        if topology.device.type != "cuda" or topology.ep.size() > 1:
            return BurstShapes(packing)
        # Graphs of TP's collectives are untested between real GPUs, so none is made.
        for_graphs = topology.tp.size() == 1 and self._model.setup.dtype == torch.bfloat16
        return BurstShapes(packing, _PASSES_IN_A_BURST, for_graphs and self._cuda_graphs)

    def _stop_finder(self, sampling: Sampling) -> StopFinder:
        # A token is at least one byte, so this many tokens cover any of the strings.
        window = max((len(stop.encode()) for stop in sampling.stop_strings), default=0) + 1

        def find_stop(tokens: list[int], checked: int) -> int | None:
            for length in range(checked + 1, len(tokens) + 1):
                if tokens[length - 1] in sampling.stop_ids:
                    return length
                if sampling.stop_strings:
                    text = self._tokenizer.decode(tokens[max(0, length - window) : length])
                    if any(stop in text for stop in sampling.stop_strings):
                        return length
            return None

        return find_stop

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = self._model.setup.source.tokenizer()
        assert tokenizer is not None  # Stop strings are refused without one.
        return tokenizer

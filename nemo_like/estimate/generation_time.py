"""The seconds that sampling a step's completions takes, and how many decode at once.

Each pass gives every active completion one token, and reads all the weights and their whole KV
cache to do so. The cache limits how many are active. While others wait for room the batch stays
full. Then it drains, and the last passes run for a few long completions alone.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_like.config import Config
from nemo_like.config.algorithm import SamplingNeeds
from nemo_like.engine.decoding.budget import cache_budget, layer_cost
from nemo_like.estimate import communication, layer_work
from nemo_like.estimate.decoders import Decoders
from nemo_like.estimate.gpu import Rates
from nemo_like.estimate.memory import bytes_per_number
from nemo_like.estimate.planner_setup import cost_model
from nemo_like.estimate.steps import DrawnStep
from nemo_like.models.architecture import Architecture
from nemo_like.models.layout import layers_by_rank
from nemo_like.planning.decoding import MOST_ROWS, likely_growth

_BYTES_PER_LOGIT = 48  # Choosing a token reads or writes a dozen fp32 tables.


class Generation(NamedTuple):
    seconds: float
    at_once: int  # The completions that one replica or server decodes together.
    completions: int  # All of that one's.


@dataclass(frozen=True)
class GenerationTimer:
    config: Config
    model: Architecture
    decoders: Decoders
    rates: Rates

    def estimate(self, step: DrawnStep) -> Generation:
        """Of the slowest replica or server: that with the most tokens, or with the longest one."""
        completions = np.reshape(step.targets, (-1, self._sampling.group_size))
        prompts = np.reshape(step.lengths, completions.shape)[:, 0] - completions[:, 0]
        # The prompts are dealt out to the replicas, each of which has a batch for each PP rank.
        count, pp = self.decoders.count, self.decoders.parallel.pp
        batch_of_prompt = np.arange(len(prompts)) % (count * pp)
        fullest = np.bincount(batch_of_prompt, completions.sum(1)).argmax()
        with_longest = batch_of_prompt[completions.max(1).argmax()]
        estimates = []
        for batch in {fullest, with_longest}:
            chosen = batch_of_prompt == batch
            replica_prompts = len(prompts[batch % count :: count])
            batches = min(pp, replica_prompts)
            seconds, rows = self._decode(prompts[chosen], completions[chosen], batches)
            in_replica = replica_prompts * self._sampling.group_size
            estimates.append(Generation(seconds, min(batches * rows, in_replica), in_replica))
        return max(estimates)

    def _decode(self, prompts: NDArray, completions: NDArray, batches: int) -> tuple[float, int]:
        """The seconds of one of a replica's `batches`, and the most rows that it has."""
        rows = self._rows_at_once(prompts, completions)
        # The completions that drain are spread evenly over all lengths, up to the longest.
        longest_first = np.sort(completions, axis=None)[::-1]
        draining = longest_first[np.arange(rows) * len(longest_first) // rows][::-1]
        drain_passes = np.diff(draining, prepend=0)
        full_passes = max(0, completions.sum() - draining.sum()) / rows

        # The full batch is one phase, and another begins whenever a draining completion ends.
        passes = np.append(full_passes, drain_passes)
        active = np.append(rows, np.arange(rows, 0, -1))
        decoded = np.append(_mean_decoded(completions), draining - drain_passes / 2)
        by_rank = self._pass_seconds(active, decoded + prompts.mean())
        # A pass goes through all the stages, each of which also serves the other batches.
        cycle = np.maximum(by_rank.sum(0), batches * by_rank.max(0))
        return float(passes @ cycle) + self._prefill_seconds(prompts), rows

    def _rows_at_once(self, prompts: NDArray, completions: NDArray) -> int:
        """A completion starts only if all that are active still have room to grow."""
        sampling, parallel = self._sampling, self.decoders.parallel
        room = sampling.room_after(int(prompts.mean()))
        own_tokens = min(_mean_decoded(completions) + likely_growth(room), room)
        tokens = own_tokens + prompts.mean() / sampling.group_size
        budget = cache_budget(0, self.model, parallel, self._itemsize)
        row_bytes = max(tokens * cost.token + cost.completion for cost in budget.rank_costs)
        fitting = int(self.decoders.cache_bytes / parallel.pp / max(row_bytes, 1))
        return max(1, min(fitting, completions.size, MOST_ROWS))

    def _pass_seconds(self, rows: NDArray, lengths: NDArray) -> NDArray:
        """[PP ranks, phases], from each phase's rows and their mean length so far."""
        model, parallel, rates = self.model, self.decoders.parallel, self.rates
        by_layer = model.for_each_layer(partial(self._layer_seconds, rows, lengths))
        ranks = layers_by_rank(parallel)
        seconds = np.array([sum(by_layer[index] for index in layers) for layers in ranks])
        head = model.hidden * model.vocab / parallel.tp
        seconds[-1] += self._matmul_seconds(rows * head, head)
        seconds[-1] += rows * model.vocab * _BYTES_PER_LOGIT / rates.memory
        if parallel.pp > 1:
            seconds += rates.latency_s
        if self.decoders.has_graphs:
            return seconds
        return np.maximum(seconds, [[len(layers) * rates.launch_s] for layers in ranks])

    def _layer_seconds(self, rows: NDArray, lengths: NDArray, index: int) -> NDArray:
        model, parallel, rates = self.model, self.decoders.parallel, self.rates
        layer = model.layer_sizes(index)
        products = rows * model.weights_per_token(index) / parallel.tp
        weights = layer_work.weights_read(model, parallel, rows, index)
        if layer.attention and layer.attention.window:
            lengths = np.minimum(lengths, layer.attention.window)
        cost = layer_cost(layer, parallel.tp, self._itemsize)
        cache_bytes = lengths * cost.token + 2 * cost.completion  # States are written back too.
        token_s, pass_s = self._beside_matmuls[index]
        seconds = self._matmul_seconds(products, weights) + pass_s
        return seconds + rows * (cache_bytes / rates.memory + token_s)

    def _matmul_seconds(self, products: NDArray, weights: NDArray | float) -> NDArray:
        """The slower of reading the weights and multiplying by them hides most of the other."""
        reading = self._itemsize * weights / self.rates.memory
        return np.hypot(2 * products / self.rates.matmul, reading)

    def _prefill_seconds(self, prompts: NDArray) -> float:
        """Each prompt is computed once for its whole group."""
        flops = cost_model(self.model, overhead_tokens=0)
        tokens = float(prompts.sum())
        linear = flops.per_token * tokens
        attention = sum(flops.sample(length, 0) for length in prompts.tolist()) - linear
        seconds = linear / self.rates.matmul + attention / self.rates.attention
        beside = tokens * sum(token_s for token_s, _ in self._beside_matmuls)
        return seconds / self.decoders.parallel.tp + beside

    @cached_property
    def _beside_matmuls(self) -> list[tuple[float, float]]:
        """Each layer's seconds in small kernels and exchanges: for a token, and for a pass."""
        model, parallel, rates = self.model, self.decoders.parallel, self.rates

        def of_layer(index: int) -> tuple[float, float]:
            traffic = communication.in_layer(model, parallel, rates, self._itemsize, index)
            moved = layer_work.token_bytes(model, parallel, self._itemsize, index)
            return moved / rates.memory + traffic.per_token, rates.layer_s + traffic.per_pass

        return model.for_each_layer(of_layer)

    @cached_property
    def _sampling(self) -> SamplingNeeds:
        sampling = self.config.algorithm.needs.sampling
        assert sampling
        return sampling

    @property
    def _itemsize(self) -> int:
        return bytes_per_number(self.config.precision)


def _mean_decoded(completions: NDArray) -> float:
    """The tokens that an active completion has so far. A long one is active for longer."""
    return float(np.average(completions / 2, weights=completions))

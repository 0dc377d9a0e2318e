"""The seconds that a planned batch takes in each kind of pass, and those of the optimizer.

The planner simulates a batch in FLOPs. Here its cost model is priced in seconds, so the same
simulation of ranks and pipeline stages gives the time.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from nemo_like.config import Config
from nemo_like.engine.layers.lm_head import KEPT_BYTES
from nemo_like.estimate import communication, layer_work
from nemo_like.estimate.gpu import Rates
from nemo_like.estimate.memory import bytes_per_number
from nemo_like.estimate.parameters import count_parameters
from nemo_like.estimate.planner_setup import cost_model
from nemo_like.estimate.repeated_work import repeated_share
from nemo_like.estimate.updates import PlannedBatch
from nemo_like.models.architecture import Architecture
from nemo_like.planning.cost import CostModel
from nemo_like.planning.pipeline import BACKWARD_COST
from nemo_like.planning.workload import BatchLengths

_ATTENTION_BACKWARD = 2.5  # It computes the scores again.
# For each weight of a rank's shard: the norm, the clip, AdamW, and the copy to the model.
_OPTIMIZER_BYTES = 4 + 8 + 28 + 6
_OFFLOADED_BYTES = 24
_HOST_BYTES_PER_S = 25e9  # Over PCIe.


class Work(NamedTuple):
    """How often each part of a model runs, in units of its forward pass."""

    matmuls: float = 1  # Of the layers.
    attention: float = 1
    head: float = 1
    small_kernels: float = 1
    exchanges: float = 1


FORWARD = Work()
TEACHER = Work(head=2)  # The student's backward pass computes the teacher's logits again.


@dataclass(frozen=True)
class TrainingTimer:
    """For a resolved config, and one of the job's models."""

    config: Config
    model: Architecture
    rates: Rates

    def seconds(self, batch: PlannedBatch, work: Work) -> float:
        """Until the slowest DP rank has finished."""
        samples = BatchLengths(list(batch.bundler.lengths), list(batch.bundler.targets))
        prices = self._prices(work, samples, batch.planner.packing.max_tokens)
        bundler = replace(batch.bundler, cost_model=prices)
        workload = replace(batch.planner, cost=prices).workload(
            list(map(bundler.tokens, batch.bundles)),
            list(map(bundler.target_count, batch.bundles)),
            list(map(bundler.cost, batch.bundles)),
        )
        # The simulation adds a backward pass to every cost, and these prices have theirs in them.
        return workload.step_time(batch.plan) / (1 + BACKWARD_COST)

    def training_work(self, batch: PlannedBatch) -> Work:
        """The forward and the backward pass together."""
        forwards = 2 if self.config.trainer.recompute else 1
        backward_matmuls = 1 if self.config.lora.rank else 2  # Frozen weights get no gradient.
        return Work(
            matmuls=forwards + backward_matmuls,
            attention=forwards + _ATTENTION_BACKWARD,
            head=1 + self._recomputed_logits(batch) + backward_matmuls,
            small_kernels=forwards + BACKWARD_COST,
            exchanges=forwards + 1,
        )

    def optimizer_seconds(self) -> float:
        """One update: reducing the gradients, AdamW, and gathering the new weights."""
        parallel, rates = self.config.parallel, self.rates
        stage_ranks = parallel.tp * parallel.cp * (parallel.dp or 1)
        link = rates.around_ring(stage_ranks, stride=max(parallel.tp, parallel.ep))
        by_stage = []
        for counts in count_parameters(self.config, self.model):
            seconds = (4 * counts.trained + _OPTIMIZER_BYTES * counts.optimized) / rates.memory
            seconds += (4 + self._itemsize) * (counts.trained - counts.optimized) / link
            if self.config.optim.offload:
                seconds += _OFFLOADED_BYTES * counts.optimized / _HOST_BYTES_PER_S
            by_stage.append(seconds)
        return max(by_stage)

    @property
    def _itemsize(self) -> int:
        return bytes_per_number(self.config.precision)

    def _recomputed_logits(self, batch: PlannedBatch) -> float:
        """The share that the LM head does not keep for its backward pass."""
        if self.config.algorithm.needs.teacher:
            return 1.0
        parallel = self.config.parallel
        logits = sum(batch.bundler.targets) * self.model.vocab / (parallel.tp * parallel.cp)
        kept = sum(map(len, batch.plan)) * KEPT_BYTES / self._itemsize
        return 1 - kept / max(logits, kept)

    def _prices(self, work: Work, samples: BatchLengths, max_tokens: int) -> CostModel:
        """In seconds on one of a stage's ranks, as if that stage had all the layers."""
        model, parallel, rates = self.model, self.config.parallel, self.rates
        itemsize = self._itemsize
        flops = cost_model(model, overhead_tokens=0)
        repeated = repeated_share(model, parallel, flops, samples)
        rank_share = (1 + repeated) / (parallel.tp * parallel.cp)
        per_matmul_flop = rank_share / rates.matmul
        per_attention_flop = work.attention * rank_share / rates.attention

        moved = sum(
            model.for_each_layer(partial(layer_work.token_bytes, model, parallel, itemsize))
        )
        traffic = model.for_each_layer(
            partial(communication.in_layer, model, parallel, rates, itemsize)
        )
        traffic.append(communication.between_stages(model, parallel, rates, itemsize))
        per_token = work.matmuls * flops.per_token * per_matmul_flop
        per_token += work.small_kernels * moved / parallel.cp / rates.memory
        per_token += work.exchanges * sum(part.per_token for part in traffic)

        logit_bytes = work.head * itemsize * model.vocab / (parallel.tp * parallel.cp)
        layer_passes = work.small_kernels * model.layers
        latency = work.exchanges * sum(part.per_pass for part in traffic)
        weights = model.for_each_layer(
            partial(layer_work.weights_read, model, parallel, max_tokens)
        )
        reading = work.matmuls * itemsize * float(sum(weights)) / rates.memory
        return CostModel(
            per_token=per_token,
            per_squared_token=flops.per_squared_token * per_attention_flop,
            per_target=work.head * flops.per_target * per_matmul_flop + logit_bytes / rates.memory,
            per_microbatch=layer_passes * rates.layer_s + latency,
            floor=max(layer_passes * rates.launch_s, reading),
            windows=tuple((window, cost * per_attention_flop) for window, cost in flops.windows),
        )

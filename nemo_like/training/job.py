"""Everything that can be found out and checked before a rank starts or a weight is read.

The facts are gathered from the cheapest to the dearest, with the checks that each one allows in
between. So a mistyped layout is refused before the weights are downloaded or the data is tokenised.
"""

import logging
from dataclasses import dataclass, replace

from nemo_like.config import Config
from nemo_like.data.corpus import Corpus
from nemo_like.data.store.order import BatchOrder
from nemo_like.estimate.facts import DataFacts, Facts, Machine
from nemo_like.estimate.planner_setup import make_planner
from nemo_like.estimate.resolve import check_without_data, resolve
from nemo_like.estimate.worst_case import WorstCase
from nemo_like.models.source import ModelSource
from nemo_like.models.teacher import check_layouts
from nemo_like.models.weight_index import WeightIndex
from nemo_like.planning.planner import Planner
from nemo_like.runtime import console
from nemo_like.runtime.devices import choose_device, gpu_memory_gb
from nemo_like.runtime.hardware import check_shared_memory, has_bf16
from nemo_like.runtime.world import find_world, is_first_rank
from nemo_like.servers.fleet import prepare_for_servers
from nemo_like.training.inputs import (
    load_corpus,
    load_source,
    load_teacher,
    require_data,
    with_weights,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    config: Config  # With the automatic values filled in, but for the size of the KV cache.
    source: ModelSource
    corpus: Corpus
    planner: Planner
    worst_case: WorstCase
    teacher: ModelSource | None = None

    @property
    def world_size(self) -> int:
        return self.config.parallel.replica_size * self.planner.dp

    @property
    def order(self) -> BatchOrder:
        config = self.config
        size = len(self.corpus.train)
        return BatchOrder(size, config.trainer.batch_size, config.data.shuffle, config.seed)

    def total_steps(self, step: int = 0, position: int = 0) -> int:
        """Counted on from where the run stands, since the batch size may have changed."""
        trainer = self.config.trainer
        return trainer.max_steps or step + self.order.steps_for(trainer.epochs, position)


def prepare_job(requested: Config) -> Job:
    console.configure(speaks=is_first_rank())
    source = load_source(requested.model, requested.cache_dir, weights=False)
    teacher = load_teacher(requested, source)
    teacher_model = teacher.architecture if teacher else None
    # A layout that suits no machine is refused as such, and not for a lack of GPUs.
    check_layouts(requested.parallel, source.architecture, teacher_model)
    machine = _find_machine(requested)
    check_without_data(requested, machine, source.architecture, teacher_model)
    if is_first_rank():
        check_shared_memory()
    require_data(requested)
    if requested.rollout.uses_servers:
        prepare_for_servers(requested.rollout, source)

    same_commit = replace(requested.model, revision=source.commit)
    source = load_source(same_commit, requested.cache_dir, weights=True)
    model = source.architecture  # Only the weights tell whether the LM head is tied.
    _announce_weights(source.weight_index)
    if teacher is not None:
        teacher = with_weights(teacher, requested.cache_dir)
        teacher_model = teacher.architecture
    corpus = load_corpus(requested, source, teacher)
    data = DataFacts.of_corpus(corpus, requested.trainer.batch_size)

    config = resolve(requested, Facts(machine, model, data, teacher_model))
    for opened in filter(None, [source, teacher]):
        _announce_merge(opened, config.precision)
    worst_case = WorstCase.of(config.algorithm.needs, data)
    return Job(config, source, corpus, make_planner(config, model), worst_case, teacher)


def _announce_weights(index: WeightIndex) -> None:
    if index.quantised:
        logger.info("The model's quantised weights are dequantised, and so is an export.")
    if carried := index.placement.carried:
        logger.info(
            "%d stored tensors are no part of the text model (%s). They are not trained, and an "
            "export copies them from the source.",
            len(carried),
            ", ".join(index.placement.carried_modules()),
        )


def _announce_merge(source: ModelSource, precision: str) -> None:
    merged, lost = source.merged, source.share_lost_in_bf16()
    if merged is None or merged.derivation is None:
        return
    base = merged.derivation.base
    logger.info("%s is an adapter, and is merged into %s in fp32.", source.name, base.name)
    if precision == "bf16" and lost:
        logger.info(
            "Computing in bf16 rounds the merged weights, which puts an error of %.0f%% into the "
            "adapter's update of the median tensor. precision=fp32 has none.",
            100 * lost,
        )
    carried = len(base.weight_index.placement.carried)
    if left_out := carried - len(merged.weight_index.placement.carried):
        logger.info(
            "PEFT's model lacks %d tensors of %s that are no part of the text model, so an export "
            "lacks them too.",
            left_out,
            base.name,
        )


def _find_machine(config: Config) -> Machine:
    world, parallel = find_world(), config.parallel
    device, dp = choose_device(config.device, parallel, world, config.rollout.gpus_per_node)
    ranks = parallel.replica_size * dp
    memory_gb = None
    if device == "cuda":
        memory_gb = gpu_memory_gb(world.local_size if world else ranks)
    return Machine(device, ranks, has_bf16(device), memory_gb)

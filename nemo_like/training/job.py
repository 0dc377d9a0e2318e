"""Everything that can be settled and checked before a rank starts or a weight is read."""

import copy
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

from nemo_like.config import Config
from nemo_like.data.corpus import Corpus, prepare_corpus
from nemo_like.data.store.order import BatchOrder
from nemo_like.errors import UserError
from nemo_like.estimate.planner_setup import make_planner
from nemo_like.estimate.sizing import Demand, choose_sizes
from nemo_like.models.adapters import adapter_shapes
from nemo_like.models.families import Architecture
from nemo_like.models.layout import check_expert_layout, check_layout, split_layers
from nemo_like.models.source import ModelSource, open_model
from nemo_like.planning.planner import Planner
from nemo_like.runtime import console
from nemo_like.runtime.devices import choose_device, gpu_memory_gb
from nemo_like.runtime.hardware import check_shared_memory, choose_precision
from nemo_like.runtime.world import find_world

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    config: Config  # With every automatic value filled in.
    source: ModelSource
    corpus: Corpus
    planner: Planner
    demand: Demand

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


def prepare_job(config: Config) -> Job:
    config, world = copy.deepcopy(config), find_world()
    console.configure(speaks=world is None or world.rank == 0)
    source = load_source(config, weights=False)
    architecture = source.architecture
    check_layout(config.parallel, architecture)
    config.device, config.parallel.dp = choose_device(config.device, config.parallel, world)
    check_expert_layout(config.parallel, architecture)
    _check_trained_weights(config, architecture)
    config.precision = choose_precision(config.precision, config.device)
    if world is None or world.rank == 0:
        check_shared_memory()
    _require_data(config)  # Before the weights are downloaded.
    same_commit = replace(config, model=replace(config.model, revision=source.commit))
    source = load_source(same_commit, weights=True)
    architecture = source.architecture  # Only the weights tell whether the LM head is tied.
    corpus = load_corpus(config, source)
    _choose_lora_tokens(config, corpus, architecture)
    datasets = [data for data in (corpus.train, corpus.validation) if data is not None]
    longest = max(int(data.lengths.max()) for data in datasets)
    validation_lengths = () if corpus.validation is None else corpus.validation.lengths
    demand = Demand.of(config, corpus.train.lengths, longest, validation_lengths)
    tokens = corpus.train.lengths.mean() + config.new_tokens
    target_share = (config.new_tokens or corpus.train.target_counts.mean()) / tokens
    config.parallel.stage_layers = split_layers(config.parallel, architecture, target_share)
    memory_gb = None
    if config.device == "cuda":
        ranks = config.parallel.replica_size * config.parallel.dp
        memory_gb = gpu_memory_gb(world.local_size if world else ranks)
    choose_sizes(config, architecture, demand, memory_gb)
    return Job(config, source, corpus, make_planner(config, architecture, demand.longest), demand)


def _check_trained_weights(config: Config, architecture: Architecture) -> None:
    if config.model.router_aux_coef and not architecture.experts:
        raise UserError("model.router_aux_coef needs a mixture of experts. Set it to 0.")
    if config.lora.rank and not adapter_shapes(architecture, config.lora):
        raise UserError("lora.targets=[mlp] finds no dense MLP in this model. Add attention.")


def _choose_lora_tokens(config: Config, corpus: Corpus, architecture: Architecture) -> None:
    """A base model has never seen a chat's tokens, and adapters alone cannot teach it those."""
    lora = config.lora
    if not lora.rank:
        return
    lora.tokens = sorted(set(corpus.special_targets if lora.tokens is None else lora.tokens))
    if outside := [token for token in lora.tokens if not 0 <= token < architecture.vocab]:
        raise UserError(
            f"lora.tokens holds {outside[0]}. Use ids from 0 to {architecture.vocab - 1}."
        )


def cache_dir(config: Config) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nemo-like"
    return Path(config.cache_dir or default).expanduser().absolute()


def load_source(config: Config, *, weights: bool) -> ModelSource:
    try:
        cache_dir(config).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cache_dir cannot be created ({error}). Choose another.") from None
    return open_model(
        config.model, cache_dir(config), weights=weights, hub_cache=_hub_cache(config)
    )


def _hub_cache(config: Config) -> Path | None:
    """Unless the user names a place, huggingface_hub chooses it."""
    return cache_dir(config) / "hub" if config.cache_dir else None


def _require_data(config: Config) -> None:
    if config.data.train is None and not (config.task == "eval" and config.data.validation):
        raise UserError(
            f"data.train is not set, so there are no rows for model.name={config.model.name}. "
            "Give a file, glob, folder or hub name, or data=demo for the bundled rows."
        )


def load_corpus(config: Config, source: ModelSource) -> Corpus:
    _require_data(config)
    new_tokens, context = config.new_tokens, source.architecture.context
    max_length = config.data.max_length or context
    if max_length <= new_tokens and not config.data.max_length:
        raise UserError(
            f"algorithm.max_new_tokens={new_tokens} leaves no room for a prompt in the model's "
            f"context of {context}. Lower it."
        )
    if max_length <= new_tokens:
        raise UserError(
            f"data.max_length={max_length} bounds prompt and completion together, and leaves no "
            f"room beside algorithm.max_new_tokens={new_tokens}. Raise the one or lower the other."
        )
    corpus = prepare_corpus(
        config.data,
        source,
        cache_dir(config),
        max_length=max_length - new_tokens,
        prompts=new_tokens > 0,
        trains=config.task != "eval",
        hub_cache=_hub_cache(config),
    )
    for note in corpus.notes:
        logger.info(note)
    if (longest := int(corpus.train.lengths.max()) + new_tokens) > context:
        logger.info("Samples reach %d tokens, beyond the model's context of %d.", longest, context)
    return corpus

"""The one place where a config's automatic values are filled in.

`resolve` reads no file, no environment and no device, and changes nothing. Training, evaluation and
task=plan all call it, so a plan has the settings that the run will have.
"""

from dataclasses import replace

from nemo_like.config import Config
from nemo_like.config.algorithm import Needs, algorithm_keys
from nemo_like.config.dotted import with_settings
from nemo_like.errors import UserError
from nemo_like.estimate.facts import DataFacts, Facts, Machine
from nemo_like.estimate.planner_setup import with_planner_defaults
from nemo_like.estimate.sizing import check_max_tokens, choose_sizes
from nemo_like.estimate.worst_case import WorstCase
from nemo_like.models.adapters import check_targets
from nemo_like.models.architecture import Architecture
from nemo_like.models.layout import check_expert_layout, split_layers
from nemo_like.models.structure import TransformersArchitecture
from nemo_like.models.teacher import about_teacher, check_layouts


def resolve(requested: Config, facts: Facts) -> Config:
    """The config with every automatic value filled in. Raises a UserError if it cannot run."""
    check_without_data(requested, facts.machine, facts.model, facts.teacher)
    config = _for_staleness(_for_machine(requested, facts.machine))
    config = with_max_length(config, facts.model)
    needs = config.algorithm.needs
    target_share = _target_share(facts.data, needs)
    config = with_settings(
        config,
        {
            "optim.lr": config.learning_rate,
            "lora.tokens": _lora_tokens(config, facts),
            "parallel.stage_layers": split_layers(config.parallel, facts.model, target_share),
        },
    )
    worst_case = WorstCase.of(needs, facts.data)
    if facts.model.rope_switch or (facts.teacher and facts.teacher.rope_switch):
        worst_case = replace(worst_case, largest_pair=0)  # One side may lie past the switch.
    check_max_tokens(config, worst_case)
    config = choose_sizes(config, facts.model, worst_case, facts.machine.memory_gb, facts.teacher)
    return with_planner_defaults(config, facts.model)


def with_max_length(config: Config, model: Architecture) -> Config:
    """The part of `resolve` after which the algorithm's needs know the room of any completion."""
    algorithm = config.algorithm.with_max_length(config.data.max_length or model.context)
    return replace(config, algorithm=algorithm)


def check_without_data(
    requested: Config, machine: Machine, model: Architecture, teacher: Architecture | None = None
) -> None:
    """The refusals of `resolve` that need not wait for the weights or for tokenising."""
    config = _for_staleness(_for_machine(requested, machine))
    check_layouts(config.parallel, model, teacher)
    check_expert_layout(config.parallel, model)
    if teacher is not None:
        with about_teacher():
            check_expert_layout(config.parallel, teacher)
    if config.model.router_aux_coef:
        _check_balancing_loss(model)
    check_targets(model, config.lora)
    sampling = config.algorithm.needs.sampling
    if sampling and sampling.replay_routing and not model.routed_layers:
        raise UserError(
            "algorithm.replay_routing needs a mixture of experts whose routers choose by a top-k, "
            "and this model has none. Remove it."
        )
    together = config.algorithm.needs.together
    if config.packing.rows and config.packing.rows < together:
        raise UserError(
            f"packing.rows={config.packing.rows} cannot hold the {together} samples that this "
            f"algorithm needs in one microbatch. Use packing.rows={together} or more."
        )


def _check_balancing_loss(model: Architecture) -> None:
    if not model.experts:
        raise UserError("model.router_aux_coef needs a mixture of experts. Set it to 0.")
    if isinstance(model, TransformersArchitecture) and not model.routers:
        raise UserError(
            "model.router_aux_coef weighs transformers' load-balancing loss, and this model's "
            "family has none. Set it to 0."
        )


def _for_machine(config: Config, machine: Machine) -> Config:
    precision = config.precision
    if precision == "auto":
        precision = "bf16" if machine.has_bf16 else "fp32"
    dp = config.parallel.dp or max(1, machine.ranks // config.parallel.replica_size)
    return with_settings(
        config, {"device": machine.device, "precision": precision, "parallel.dp": dp}
    )


def _for_staleness(config: Config) -> Config:
    if not config.rollout.max_staleness:
        return config
    algorithm = config.algorithm.for_stale_rollouts(algorithm_keys(config.given))
    return with_settings(config, {"algorithm": algorithm})


def _target_share(data: DataFacts, needs: Needs) -> float:
    """The share of all tokens that are trained on, with completions at their longest."""
    if needs.sampling:
        room = needs.sampling.room_after(int(data.mean_length))
        return room / (data.mean_length + room)
    if needs.rows == "pairs":  # The second reply comes on top of the longer side.
        return data.mean_targets / (data.mean_length + data.mean_targets / 2)
    return data.mean_targets / data.mean_length


def _lora_tokens(config: Config, facts: Facts) -> list[int] | None:
    """A base model has never seen a chat's tokens, and adapters alone cannot teach it those."""
    lora = config.lora
    if not lora.rank:
        return lora.tokens
    chosen = facts.data.special_targets if lora.tokens is None else lora.tokens
    tokens = sorted({*chosen, *facts.model.added_tokens})  # Only the adapter can carry new rows.
    vocab = facts.model.vocab
    for token in tokens:
        if not 0 <= token < vocab:
            raise UserError(f"lora.tokens holds {token}. Use ids from 0 to {vocab - 1}.")
    return tokens

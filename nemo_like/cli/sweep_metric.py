"""The value that a job returns to Hydra, by which a sweeper such as Optuna compares its trials.

It is the job's last value of `checkpoint.best`, or else of the algorithm's main validation metric.
"""

from contextlib import suppress
from enum import Enum

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from nemo_like.cli import schemas
from nemo_like.cli.origins import origins_of
from nemo_like.config import Config
from nemo_like.errors import RunError, UserError
from nemo_like.runtime.world import find_world, is_first_rank
from nemo_like.tasks import TaskFolders

_VALIDATING_TASKS = ("train", "eval")


def _metric(config: Config) -> str | None:
    return config.checkpoint.best or config.algorithm.needs.main_metric


def _direction(config: Config) -> str:
    """In Optuna's words."""
    is_higher_better = config.algorithm.needs.directions.get(str(_metric(config))) == "higher"
    return "maximize" if is_higher_better else "minimize"


def final_value(config: Config, folders: TaskFolders | None) -> float | None:
    """None if the job's last step was not validated, or if its value was not finite.

    Of the ranks that a launcher has started, only the first gives an answer.
    """
    metric = _metric(config)
    if metric is None or config.task not in _VALIDATING_TASKS or not is_first_rank():
        return None
    rows = folders.metrics() if folders else []
    if not rows:
        return None
    return rows[-1].get(metric)


def needs_values(sweeper: DictConfig) -> bool:
    """Hydra's own sweeper only goes through a grid. Its plugins search by the jobs' values."""
    return not sweeper._target_.endswith(".BasicSweeper")


def prepare_search(sweep_config: DictConfig) -> None:
    """Before a search has any job, tell its sweeper whether the metric should fall or rise."""
    sweeper = sweep_config.hydra.sweeper
    if not needs_values(sweeper):
        return
    if find_world():
        raise UserError(
            "Under torchrun or srun each rank would run a search of its own. Start this sweep "
            "once, and let hydra/launcher=submitit_slurm start the ranks of its jobs."
        )
    if not isinstance(sweeper.get("direction"), Enum):  # Optuna's default. A user's choice is text.
        return
    sweeper.direction = sweeper.direction.name
    # The settings that the jobs share may be incomplete. Each job checks the direction again.
    with suppress(OmegaConfBaseException, UserError, ValueError):
        sweeper.direction = _direction(schemas.to_dataclass(sweep_config))
    origins_of(sweep_config).derived_direction = sweeper.direction


def check_job_has_value(config: Config, composed: DictConfig) -> None:
    """Refuse a job that would train for nothing, as the sweeper could not use its result."""
    metric = _metric(config)
    if metric is None:
        raise UserError(
            f"This sweeper needs a value for each job, but algorithm={config.algorithm.name} "
            "declares no metric with a direction. Declare one, or use hydra/sweeper=basic."
        )
    if config.task not in _VALIDATING_TASKS:
        raise UserError(
            f"This sweeper compares its jobs by {metric}, which task={config.task} does not "
            "measure. Use task=train or task=eval, or hydra/sweeper=basic."
        )
    if config.task == "train" and not config.data.validates:
        raise UserError(
            f"This sweeper compares its jobs by {metric}, but there is nothing to validate on. "
            "Set data.validation or data.validation_fraction."
        )
    if origins_of(composed).derived_direction not in (None, _direction(config)):
        raise UserError(
            f"This job is judged by {metric}, which the settings outside the search do not imply. "
            f"If all of the jobs are, add hydra.sweeper.direction={_direction(config)}."
        )


def required_value(config: Config, folders: TaskFolders | None) -> float | None:
    """`final_value`, for a sweeper that cannot do without it."""
    value = final_value(config, folders)
    if value is None and is_first_rank():
        raise RunError(
            f"Job {HydraConfig.get().job.num + 1} has no finite {_metric(config)} at its last step "
            "for the sweeper. With trainer.stop_after, set trainer.validate_every to match."
        )
    return value

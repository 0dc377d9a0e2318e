"""Running one job: from Hydra's composed config to a checked `Config`, and on to its task."""

import logging
from dataclasses import replace
from importlib import import_module

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from nemo_like.cli import schemas
from nemo_like.cli.folders import launched_run_dir
from nemo_like.cli.messages import explain
from nemo_like.cli.origins import origins_of
from nemo_like.cli.resolvers import bundled_file
from nemo_like.config import Config
from nemo_like.config.algorithm import algorithm_keys
from nemo_like.config.checks import check
from nemo_like.errors import RunError, UserError
from nemo_like.runtime import console, signals
from nemo_like.runtime.world import is_first_rank
from nemo_like.tasks import TaskFolders

logger = logging.getLogger(__name__)


class EndOfCommand(BaseException):
    """Carries a job's error past Hydra, which catches any `Exception` and starts the next job."""

    def __init__(self, error: RunError) -> None:
        self.error = error


def run_single_job(composed: DictConfig) -> tuple[Config, TaskFolders | None]:
    """Run a job that is not part of a sweep."""
    try:
        config = _with_run_dir(to_config(composed), composed)
        return config, run_task(config)
    except RunError as error:
        raise EndOfCommand(error) from None


def to_config(composed: DictConfig) -> Config:
    """Resolve the interpolations, and refuse the settings that are wrong on any machine."""
    origins = origins_of(composed)
    for path in origins.replacing:
        logger.info("Using %s in place of the built-in config of that name.", path)
    try:
        config = schemas.to_dataclass(composed)
    except OmegaConfBaseException as error:
        raise UserError(explain(error, origins.algorithm)) from None
    if config.algorithm.name != origins.algorithm:
        raise UserError(
            f"algorithm.name={config.algorithm.name} cannot be set as a key, because it decides "
            f"which keys there are. Use algorithm={config.algorithm.name}."
        )
    algorithm = config.algorithm.with_defaults(algorithm_keys(origins.given))
    config = replace(config, algorithm=algorithm, given=frozenset(origins.given))
    check(config)
    if "data.train" not in config.given and not origins.model_is_preset:
        # The demo rows are only for trying the presets out.
        config = replace(config, data=replace(config.data, train=None))
    elif "data.train" not in config.given and algorithm.needs.rows == "pairs":
        config = replace(config, data=replace(config.data, train=bundled_file("pairs_train.jsonl")))
    return config


def _with_run_dir(config: Config, composed: DictConfig) -> Config:
    """If `run_dir` stays None, the task makes a new folder or needs none."""
    if config.run_dir is not None:
        return config
    hydra = HydraConfig.get()
    if hydra.run.dir != ".":
        given = config.given | {"run_dir"}
        return replace(config, run_dir=hydra.runtime.output_dir, given=given)
    if config.task == "export" or config.checkpoint.load:
        return config
    return replace(config, run_dir=launched_run_dir(config, composed))


def run_task(config: Config) -> TaskFolders | None:
    signals.exit_on_stop(config.trainer.stop_marker)
    if config.task == "train":
        from nemo_like.runtime.wandb_run import check_settings  # Slow to import.

        check_settings(config.logger)
    return import_module(f"nemo_like.tasks.{config.task}").run(config)


def configure_console() -> None:
    console.configure(speaks=is_first_rank())

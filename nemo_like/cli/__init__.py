"""The Hydra entry point. Below it, the config is plain dataclasses."""

import difflib
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_like import config as schema
from nemo_like.cli import folders, loader, sweep
from nemo_like.cli.arguments import with_quotes
from nemo_like.cli.yaml_files import CONF as CONF
from nemo_like.cli.yaml_files import PACKAGE
from nemo_like.config.checks import check
from nemo_like.errors import RunError, UserError
from nemo_like.runtime import console, signals
from nemo_like.runtime.world import find_world

logger = logging.getLogger(__name__)

loader.install()
_store = ConfigStore.instance()
_store.store(name="schema", node=schema.Config)
_store.store(group="algorithm", name="sft_schema", node=schema.SftConfig)
_store.store(group="algorithm", name="grpo_schema", node=schema.GrpoConfig)
OmegaConf.register_new_resolver(
    "bundled", lambda name: str(PACKAGE / "data" / "bundled" / name), replace=True
)
OmegaConf.register_new_resolver("either", lambda first, second: first or second, replace=True)
OmegaConf.register_new_resolver(
    "at_most", lambda value, limit: max(1, min(value, limit)), replace=True
)


def _ranks_that_fit(wanted: int, device: str) -> int:
    """`wanted`, or fewer if a plain start finds fewer GPUs than that, but some."""
    import torch  # Here, so that --help and other configs do not wait for it.

    gpus = 0 if device == "cpu" or find_world() else torch.cuda.device_count()
    return min(wanted, gpus or wanted)


OmegaConf.register_new_resolver("expanduser", os.path.expanduser, replace=True)
OmegaConf.register_new_resolver("new_sweep_dir", folders.default_sweep_dir, replace=True)
OmegaConf.register_new_resolver("ranks_that_fit", _ranks_that_fit, replace=True)


def typed(composed: DictConfig) -> schema.Config:
    """Merging into the schema again also refuses the unknown keys that `+key=value` lets in."""
    algorithm = OmegaConf.get_type(composed.algorithm)
    assert algorithm is not None
    values = OmegaConf.to_container(composed, resolve=False)
    config = OmegaConf.to_object(OmegaConf.merge(schema.Config(algorithm=algorithm()), values))
    assert isinstance(config, schema.Config)
    origins = loader.origins_of(composed)
    config.given = frozenset(origins.given)
    check(config)
    if "data.train" not in config.given and not origins.model_is_preset:
        config.data.train = None  # The demo rows are only for trying the presets out.
    return config


@contextmanager
def _exit_on_failure() -> Iterator[None]:
    try:
        try:
            yield
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(_explain(error)) from None
    except RunError as error:
        console.show_failure(error)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


@hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
def _run(composed: DictConfig) -> None:
    with _exit_on_failure():
        for path in loader.origins_of(composed).replacing:
            logger.info("Using %s in place of the built-in config of that name.", path)
        config = typed(composed)
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            sweep.run_job(config, composed, _run_task)
            return
        if config.run_dir is None and config.task != "export" and not config.checkpoint.load:
            config.run_dir = folders.launched_run_dir(config, composed)
        _run_task(config)


def _run_task(config: schema.Config) -> None:
    with _exit_on_failure():
        signals.exit_on_stop(config.trainer.stop_marker)
        _configure_console()  # A job of a sweep may be in a new process.
        if config.task == "train":
            from nemo_like.runtime.wandb_run import check_settings  # Slow to import.

            check_settings(config.logger)
        import_module(f"nemo_like.tasks.{config.task}").run(config)


def _configure_console() -> None:
    world = find_world()
    console.configure(speaks=world is None or world.rank == 0)


def _explain(error: BaseException) -> str:
    """Hydra's complaint, with the key that was probably meant."""
    cause = error.__cause__ or error.__context__
    if not isinstance(cause, OmegaConfBaseException):
        cause = error
    key, text = getattr(cause, "full_key", None), str(cause)
    if group := re.search(r"Could not override '([\w/]+)'\. No match", text):
        key, text = group[1], "is not in struct"
    if not key:
        return re.sub(r"\s*\w+_schema\n", "\n", text.split("Config search path")[0]).strip()
    if " not in " not in text:
        return f"{key}: {text.splitlines()[0]}. See docs/configuration.md."
    known = loader.KEYS
    if key in known:
        return f"{key} is a GRPO setting. Add algorithm=grpo, or remove it."
    close = difflib.get_close_matches(key, known)
    close += [name for name in known if name.endswith(f".{key.split('.')[-1]}")]
    hint = f"Did you mean {' or '.join(dict.fromkeys(close))}?" if close else "--help lists them."
    return f"{key} is not a setting. {hint}"


def main() -> None:
    _configure_console()
    # NCCL then takes its buffers when a communicator is made, and not at its first large message.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")  # Its Triton kernels need a compiler.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # No pool of processes a rank.
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Every microbatch has another length, which would fragment segments of a fixed size.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and leaves the exit status to us.
    with _exit_on_failure():
        sys.argv[1:] = map(with_quotes, sys.argv[1:])
        _run()

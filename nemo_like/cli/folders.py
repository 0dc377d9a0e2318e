"""Naming a job's folder after the job and its settings.

Two jobs then never share a folder by accident, and a job that is started again finds its own.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
from omegaconf import DictConfig, OmegaConf

from nemo_like.cli.loader import KEYS, origins_of
from nemo_like.config import Config
from nemo_like.config.fields import settings
from nemo_like.errors import UserError

OUTPUTS = Path("outputs")

# These say where, or for how long, one attempt runs. They tell jobs apart only when swept over.
_OF_ONE_ATTEMPT = {
    "run_dir",
    "cache_dir",
    "trainer.stop_marker",
    "trainer.stop_after",
    "trainer.timeout_s",
}
# These say how a run is read, and not which.
_OF_A_READER = ("task", "checkpoint.load", "export.")
# The value of such a resolver differs from one attempt to the next.
_UNSTABLE = re.compile(r"\$\{(now|bundled):")

# A checkpoint of format 1 records what was derived for these, or what was then their default.
_DERIVED = {
    "device",
    "precision",
    "parallel.dp",
    "parallel.stage_layers",
    "packing.max_tokens",
    "partition.budget",
    "trainer.recompute",
    "data.max_length",
}
_FORMAT_1_DEFAULTS = {
    "optim.lr": 2e-5,
    "export.dtype": "source",
    "data.overlong": "truncate",
    "algorithm.minibatches": 1,
    "algorithm.epochs": 1,
}


def launch_name() -> str | None:
    """A name that all ranks know, and that lasts when SLURM or torchrun starts them again."""
    env = os.environ
    if job := env.get("SLURM_JOB_ID"):
        return f"slurm-{job}"
    if "TORCHELASTIC_RUN_ID" in env and env.get("LOCAL_WORLD_SIZE") == env.get("WORLD_SIZE"):
        agent = psutil.Process(os.getppid())
        return f"{time.strftime('%F_%H-%M-%S', time.localtime(agent.create_time()))}-{agent.pid}"
    return None


def default_sweep_dir(now: str) -> str:
    return str(OUTPUTS / f"sweep-{launch_name() or now}")


def launched_run_dir(config: Config, composed: DictConfig) -> str | None:
    """The default run directory of a single job, if it is one that may be started again."""
    name = launch_name()
    if name is None:
        return None
    own = digest(config, composed)
    if _belongs_to(OUTPUTS / name, config, [own]):
        return str(OUTPUTS / name)
    return str(OUTPUTS / f"{name}-{own}")


def job_name(config: Config, composed: DictConfig) -> str:
    """A job's name in its sweep: its choices, for people to read, and then its digest."""
    words = []
    for key, value in sorted(origins_of(composed).swept.items()):
        choice = f"{key.rpartition('.')[2]}-{Path(value).name}"
        words.append(re.sub(r"[^\w.-]+", "-", choice, flags=re.ASCII).strip("-"))
    return f"{'_'.join(words)[:80] or 'job'}-{digest(config, composed)}"


def find_job(sweep_dir: Path, config: Config, composed: DictConfig) -> Path | None:
    """The folder that a job with these settings made, whichever keys its sweep varied."""
    digests = [digest(config, composed)]
    ignored: tuple[str, ...] = ()
    if config.task in ("eval", "export"):
        ignored = _OF_A_READER
        as_trained = replace(config, task="train", checkpoint=replace(config.checkpoint, load=None))
        digests = [digest(as_trained, composed), digest(config, composed, ignored), *digests]
    for ending in digests:
        if found := sorted(sweep_dir.glob(f"*-{ending}")):
            return found[0]
    for folder in sorted(sweep_dir.glob("[0-9]*")):
        if folder.name.isdigit() and _belongs_to(folder, config, digests, ignored):
            return folder
    if ignored and any(sweep_dir.glob("*/checkpoints")):
        raise UserError(
            f"run_dir={sweep_dir} is a sweep, but none of its jobs has these settings. Give the "
            "sweep's own overrides, or one job's folder as run_dir."
        )
    return None


def digest(config: Config, composed: DictConfig, ignored: tuple[str, ...] = ()) -> str:
    """Of the settings that differ from their defaults, so that a new key changes no name."""
    defaults = _values(Config(algorithm=type(config.algorithm)()))
    swept = origins_of(composed).swept
    written, telling = as_written(composed), {}
    for key, value in _values(config).items():
        if key.startswith(ignored) or (key in _OF_ONE_ATTEMPT and key not in swept):
            continue
        if _UNSTABLE.search(written[key]):
            value = written[key]
        if value != defaults[key] or key == "algorithm.name":
            telling[key] = value
    return hashlib.sha256(json.dumps(telling, sort_keys=True).encode()).hexdigest()[:10]


def as_written(composed: DictConfig) -> dict[str, str]:
    """Each setting before its interpolations are resolved."""
    tree, written = OmegaConf.to_container(composed, resolve=False), {}
    for key in KEYS:
        value: Any = tree
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        written[key] = str(value)
    return written


def _values(config: Config) -> dict[str, Any]:
    return {key: value for key, value, _ in settings(config)}


def _belongs_to(
    folder: Path, config: Config, digests: list[str], ignored: tuple[str, ...] = ()
) -> bool:
    """For a folder of format 1, whose name does not say whose it is. Its checkpoints do.

    The first job that they fit leaves its digest there, as later checkpoints record other keys.
    """
    if claims := list(folder.glob(".job-*")):
        return claims[0].name.removeprefix(".job-") in digests
    values = _values(config)
    for saved in _saved_settings(folder):
        keys = (saved.keys() & values.keys()) - _OF_ONE_ATTEMPT
        keys = {key for key in keys if not key.startswith(ignored)}
        if all(_agrees(key, saved[key], values[key], key in config.given) for key in keys):
            if config.task == "train":
                with suppress(OSError):  # Entering the folder will report it.
                    (folder / f".job-{digests[0]}").touch()
            return True
    return False


def _saved_settings(folder: Path) -> Iterable[dict[str, Any]]:
    for path in folder.glob("checkpoints/step-*/state.json"):
        try:
            yield json.loads(path.read_text())["settings"]
        except (OSError, ValueError, KeyError):
            continue  # A damaged checkpoint says nothing.


def _agrees(key: str, saved: Any, value: Any, is_given: bool) -> bool:
    if saved == value:
        return True
    if key in ("data.train", "data.validation") and "/data/bundled/" in str(saved):
        if key == "data.train" and value is None:
            return True  # The demo rows were then the default for every model.
        return Path(str(saved)).name == Path(str(value)).name  # The package may have moved.
    if is_given:
        return False
    return key in _DERIVED or (key, saved) in _FORMAT_1_DEFAULTS.items()

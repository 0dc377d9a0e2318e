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
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

import psutil
from omegaconf import DictConfig, OmegaConf

from nemo_like.cli.origins import origins_of
from nemo_like.config import Config
from nemo_like.config.fields import settings
from nemo_like.errors import UserError
from nemo_like.runtime.run_state import agrees_with_format_1

OUTPUTS = Path("outputs")

# These say where, or for how long, one attempt runs. They tell jobs apart only when swept over.
_KEYS_OF_ONE_ATTEMPT = {
    "run_dir",
    "cache_dir",
    "trainer.stop_marker",
    "trainer.stop_after",
    "trainer.timeout_s",
}
# These say how a run is read, and not which.
_KEYS_OF_A_READER = ("task", "checkpoint.load", "export.")
# The value of such a resolver differs from one attempt to the next.
_UNSTABLE_RESOLVER = re.compile(r"\$\{(now|bundled):")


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
    job_digest = digest(config, composed)
    if _belongs_to(OUTPUTS / name, config, [job_digest]):
        return str(OUTPUTS / name)
    return str(OUTPUTS / f"{name}-{job_digest}")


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
        ignored = _KEYS_OF_A_READER
        as_trained = replace(config, task="train", checkpoint=replace(config.checkpoint, load=None))
        digests = [digest(as_trained, composed), digest(config, composed, ignored), *digests]
    for ending in digests:
        if matches := sorted(sweep_dir.glob(f"[!.]*-{ending}")):  # Not the hidden stop markers.
            return matches[0]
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
    """A hash of the settings that differ from their defaults, so that a new key changes no name.

    Keys that begin with one of `ignored` are left out.
    """
    values = _values(config)
    defaults = _default_values(config)
    written = as_written(composed, values)
    swept = origins_of(composed).swept
    changed = {"algorithm.name": config.algorithm.name}
    for key, value in values.items():
        if key.startswith(ignored) or (key in _KEYS_OF_ONE_ATTEMPT and key not in swept):
            continue
        if _UNSTABLE_RESOLVER.search(written[key]):
            value = written[key]
        if key not in defaults or value != defaults[key]:
            changed[key] = value
    text = json.dumps(changed, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _default_values(config: Config) -> dict[str, Any]:
    """The defaults of a job with this algorithm. A key that must be given has none."""
    required = {}
    for item in fields(config.algorithm):
        if item.init and item.default is MISSING and item.default_factory is MISSING:
            required[item.name] = getattr(config.algorithm, item.name)
    defaults = _values(Config(algorithm=type(config.algorithm)(**required)))
    for key in list(defaults):
        if key.startswith("algorithm.") and key.split(".")[1] in required:
            del defaults[key]
    return defaults


def as_written(composed: DictConfig, keys: Iterable[str]) -> dict[str, str]:
    """These settings before their interpolations are resolved."""
    tree = OmegaConf.to_container(composed, resolve=False)
    written = {}
    for key in keys:
        value: Any = tree
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        written[key] = str(value)
    return written


def _values(config: Config) -> dict[str, Any]:
    """With the learning rate filled in, as the names of existing folders were made from it."""
    values = {key: value for key, value, _ in settings(config)}
    return values | {"optim.lr": config.learning_rate}


def _belongs_to(
    folder: Path, config: Config, digests: list[str], ignored: tuple[str, ...] = ()
) -> bool:
    """Whether a folder of format 1 is this job's. Its name has no digest, so its checkpoints tell.

    The first job that they fit leaves its digest there, as later checkpoints record other keys.
    """
    if claims := list(folder.glob(".job-*")):
        return claims[0].name.removeprefix(".job-") in digests
    for saved in _saved_settings(folder):
        if _fits(config, saved, ignored):
            if config.task == "train":
                with suppress(OSError):  # Entering the folder will report it.
                    (folder / f".job-{digests[0]}").touch()
            return True
    return False


def _fits(config: Config, saved: dict[str, Any], ignored: tuple[str, ...]) -> bool:
    """Whether a job with this config could have saved these settings in format 1."""
    for key, value in _values(config).items():
        if key not in saved or key in _KEYS_OF_ONE_ATTEMPT or key.startswith(ignored):
            continue
        if not agrees_with_format_1(key, saved[key], value, key in config.given):
            return False
    return True


def _saved_settings(folder: Path) -> Iterable[dict[str, Any]]:
    for path in folder.glob("checkpoints/step-*/state.json"):
        try:
            yield json.loads(path.read_text())["settings"]
        except (OSError, ValueError, KeyError):
            continue  # A damaged checkpoint says nothing.

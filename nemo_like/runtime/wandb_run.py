"""The run's one wandb run."""

import logging
import netrc
import os
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import wandb

from nemo_like.config import Config
from nemo_like.runtime.durable import replace_text

logger = logging.getLogger(__name__)


def _logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(wandb.setup().settings.base_url).netloc
    with suppress(OSError, netrc.NetrcParseError):
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    return False


def run_id(run_dir: Path) -> str:
    """Kept in a file, so that a job killed before its first checkpoint resumes the same run."""
    path = run_dir / ".wandb_id"
    if not path.exists():
        replace_text(path, os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6))
    return path.read_text()


def start_wandb(config: Config, run_dir: Path, identity: str) -> wandb.Run:
    os.environ.setdefault("WANDB_SILENT", "true")
    mode = config.logger.mode
    if mode == "auto":
        mode = os.environ.get("WANDB_MODE", "online")
    if mode == "online" and _logged_in():
        try:
            return _start(config, run_dir, identity, mode)
        except wandb.Error as error:
            reason = str(error).splitlines()[0]
            logger.warning("wandb cannot be reached (%s). Logging offline instead.", reason)
            wandb.teardown()
    return _start(config, run_dir, identity, "offline" if mode == "online" else mode)


def _start(config: Config, run_dir: Path, identity: str, mode: Any) -> wandb.Run:
    settings = wandb.Settings(console="off")
    if mode == "online":
        settings.init_timeout = config.logger.timeout_s
        settings.finish_timeout = 3 * config.logger.timeout_s
    run = wandb.init(
        dir=run_dir,
        mode=mode,
        id=identity,
        resume="allow" if mode == "online" else None,
        project=config.logger.project or os.environ.get("WANDB_PROJECT", "nemo-like"),
        entity=config.logger.entity,
        name=config.logger.name or os.environ.get("WANDB_NAME", run_dir.name),
        config=asdict(config),
        allow_val_change=True,
        settings=settings,
    )
    # wandb's own counter cannot go back, as a resumed run's steps may.
    run.define_metric("*", step_metric="step")
    return run


def as_table(records: Sequence[Mapping[str, Any]]) -> wandb.Table:
    def cell(name: str, value: Any) -> Any:
        """wandb wants one type in a column, and users' columns may hold anything."""
        return value if name.startswith("reward") else str(value)

    columns: list[Any] = list(dict.fromkeys(name for record in records for name in record))
    return wandb.Table(
        columns, [[cell(name, row.get(name)) for name in columns] for row in records]
    )

"""The run's one wandb run, which lasts across resumes.

Logging must never prompt, or stop a job: without a login or a server it goes on offline. wandb's
own settings decide whatever the `logger` keys leave open.
"""

import logging
import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb
from wandb.sdk import wandb_setup

from nemo_like.config import Config
from nemo_like.config.fields import as_tree
from nemo_like.config.outputs import LoggerConfig
from nemo_like.errors import UserError
from nemo_like.runtime.durable import replace_text
from nemo_like.runtime.redaction import without_secrets

logger = logging.getLogger(__name__)

_STAYS_LOCAL = ("offline", "dryrun", "disabled")


def _users_settings() -> wandb.Settings:
    """From wandb's settings files and the environment. `wandb.setup` would start a process."""
    os.environ.setdefault("WANDB_SILENT", "true")
    return wandb_setup.singleton().settings


def check_settings(config: LoggerConfig) -> None:
    """Have wandb find now what it would refuse once the model has loaded."""
    if config.mode == "disabled":
        return
    source = "logger.project"
    try:
        wandb.Settings(project=config.project)
        for name, value in os.environ.items():
            source = name
            if name.startswith("WANDB_"):
                wandb.Settings(resume="allow").update_from_env_vars({name: value})
        source = "wandb's settings"
        settings = _users_settings()
    except (wandb.Error, ValueError) as error:
        lines = str(error).splitlines()
        reason = lines[2] if len(lines) > 2 else lines[0]  # pydantic has two lines of heading.
        reason = reason.partition(" [type=")[0].strip().rstrip(".")
        hint = " A team goes in logger.entity." if "project" in source.lower() else ""
        raise UserError(f"{source}: {reason}. Correct it, or use logger=none.{hint}") from None
    # wandb skips the whole of its settings files for one mistake, and would then upload the run.
    files = settings.read_system_settings()
    for key in files.all().keys() & {"mode", "project", "entity"}:
        if f"WANDB_{key.upper()}" not in os.environ and getattr(settings, key) != files.all()[key]:
            paths = " or ".join(map(str, files.sources))
            raise UserError(f"wandb cannot use {paths}. Correct it, or use logger=none.")


def run_id(run_dir: Path) -> str:
    """Kept in a file, so that a job killed before its first checkpoint resumes the same run."""
    path = run_dir / ".wandb_id"
    if not path.exists():
        replace_text(path, os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6))
    return path.read_text()


def start_wandb(config: Config, run_dir: Path, identity: str) -> wandb.Run | None:
    """None if wandb is disabled."""
    mode = config.logger.mode
    if mode == "auto":
        mode = _users_settings().mode
    if mode == "disabled":
        return None
    if mode not in _STAYS_LOCAL:
        try:
            if wandb.login(prompt=False, verify=False):
                return _start(config, run_dir, identity, mode)
        except wandb.Error as error:
            reason = str(error).partition("\n")[0]
            logger.warning("wandb cannot be reached (%s). Logging offline instead.", reason)
            wandb.teardown()
    return _start(config, run_dir, identity, "offline")


def _start(config: Config, run_dir: Path, identity: str, mode: Any) -> wandb.Run:
    users_settings = _users_settings()
    settings = wandb.Settings(console="off")
    if mode != "offline":
        settings.init_timeout = config.logger.timeout_s
        settings.finish_timeout = 3 * config.logger.timeout_s
    command = sys.argv
    sys.argv = without_secrets(command, config)  # wandb uploads it, and has no setting for it.
    try:
        run = wandb.init(
            dir=run_dir,
            mode=mode,
            id=identity,
            resume="allow",  # Offline too, so that `wandb sync` appends each job's part of the run.
            project=config.logger.project or users_settings.project or "nemo-like",
            entity=config.logger.entity,
            name=config.logger.name or users_settings.run_name or run_dir.name,
            config=without_secrets(as_tree(config), config),
            allow_val_change=True,
            settings=settings,
        )
    finally:
        sys.argv = command
    # wandb's own counter cannot go back, as a resumed run's steps may.
    run.define_metric("*", step_metric="step")
    return run


def as_table(records: Sequence[Mapping[str, Any]]) -> wandb.Table:
    """wandb wants one type in a column, so a column is text unless it holds only numbers."""
    columns: dict[str, list[Any]] = {}
    for record in records:
        for name in record:
            if name not in columns:
                columns[name] = _column(records, name)
    headings: list[Any] = [str(name) for name in columns]
    return wandb.Table(headings, [list(row) for row in zip(*columns.values(), strict=True)])


def _column(records: Sequence[Mapping[str, Any]], name: str) -> list[Any]:
    values = [record.get(name) for record in records]
    if all(value is None or _is_number(value) for value in values):
        return values
    for row, value in enumerate(values):
        if value is not None:
            values[row] = str(value)
    return values


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)

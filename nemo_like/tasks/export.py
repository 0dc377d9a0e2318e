"""`task=export`: a checkpoint as a Hugging Face model folder. Training ends with the same step."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from nemo_like.collectives import own_rank, rank_count, wait_for_all
from nemo_like.config import Config, LoraConfig
from nemo_like.engine.checkpoint import read_weights
from nemo_like.errors import UserError
from nemo_like.models.adapters import adapter_shapes, merged, peft_config
from nemo_like.models.export import write_adapter, write_json, write_model
from nemo_like.models.families import Shapes
from nemo_like.models.source import ModelSource
from nemo_like.runtime.checkpoints import Checkpoints, find_damage, identity
from nemo_like.runtime.durable import publishing
from nemo_like.runtime.run_state import RunState, read_state
from nemo_like.runtime.world import find_world
from nemo_like.tasks.job import load_source

logger = logging.getLogger(__name__)

DESCRIPTION = "model"  # A checkpoint's folder of config and tokenizer files.
_ORIGIN = "nemo_like.json"


def run(config: Config) -> None:
    if (world := find_world()) and world.rank:
        return
    checkpoint, run_dir = choose_checkpoint(config), Path(config.run_dir or ".").expanduser()
    step = read_state(checkpoint).step
    # After a fall-back from a damaged checkpoint, hf/ may be the only copy of later weights.
    newest = config.checkpoint.load is None and step >= (exported_step(run_dir / "hf") or 0)
    default = run_dir / ("hf" if newest else f"hf-step-{step:06}")
    folder = Path(config.export.dir or default).expanduser().absolute()
    check_replaceable(folder)
    export(checkpoint, folder, config)
    logger.info("Exported step %d to %s", step, folder)


def choose_checkpoint(config: Config) -> Path:
    """The one that `checkpoint.load` names, checked for damage."""
    choice = config.checkpoint.load or "latest"
    if choice in ("latest", "best") or choice.isdigit():
        if config.run_dir is None:
            raise UserError(f"task={config.task} needs the run_dir that holds the checkpoint.")
        checkpoints = Checkpoints(Path(config.run_dir).expanduser())
        if not checkpoints.steps():
            raise UserError(f"run_dir={config.run_dir} has no checkpoint.")
        if not choice.isdigit():
            newest = checkpoints.newest()
            assert newest is not None
            if choice == "latest":
                return newest
            if not (best := read_state(newest).best):
                raise UserError("checkpoint.load=best needs a run trained with checkpoint.best.")
            choice = str(best["step"])
        if int(choice) not in checkpoints.steps():
            steps = ", ".join(map(str, checkpoints.steps()))
            raise UserError(f"checkpoint.load: step {choice} is not kept. Use one of: {steps}.")
        folder = checkpoints.folder(int(choice))
    else:
        folder = Path(choice).expanduser()
    if damage := find_damage(folder):
        raise UserError(f"checkpoint.load={choice} is not a whole checkpoint: {damage}.")
    return folder


def check_replaceable(folder: Path) -> None:
    """An export replaces the whole folder, so it may hold only what an export wrote."""
    if others := set(_names(folder)) - {_ORIGIN, *_origin(folder).get("files", [])}:
        raise UserError(
            f"{folder} holds something else, such as {min(others)}. Move it, or set export.dir."
        )


def exported_step(folder: Path) -> int | None:
    return _origin(folder).get("step")


def is_export_of(checkpoint: Path, folder: Path) -> bool:
    return _origin(folder).get("checkpoint") == identity(checkpoint)


def _origin(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads((folder / _ORIGIN).read_text())
    return {}


def _names(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*"))


def export(checkpoint: Path, folder: Path, config: Config) -> None:
    """The ranks share the shards out, and each holds one at a time."""
    state = read_state(checkpoint)
    lora = LoraConfig(*(state.settings[f"lora.{key}"] for key in ("rank", "alpha", "targets")))
    read: Callable[[Shapes], dict[str, Tensor]] = partial(read_weights, checkpoint)
    if lora.rank:
        base = _base_model(state, config)
        shapes, files = adapter_shapes(base.architecture, lora), base.weights()
        adapters = read(shapes)

        def read(shapes: Shapes) -> dict[str, Tensor]:
            return {name: merged(name, files.read(name), adapters, lora.scale) for name in shapes}

    with publishing(folder) as draft:
        write_model(draft, checkpoint / DESCRIPTION, read, config.export, own_rank(), rank_count())
        wait_for_all()
        if own_rank() == 0:
            if lora.rank:
                write_adapter(draft / "adapter", adapters, peft_config(shapes, lora, base.locator))
            origin = {"step": state.step, "checkpoint": identity(checkpoint)}
            write_json(draft / _ORIGIN, origin | {"files": _names(draft)})


def _base_model(state: RunState, config: Config) -> ModelSource:
    """A LoRA checkpoint holds only the adapters."""
    for name in (state.model_locator, config.model.name):
        with suppress(UserError):
            source = load_source(
                replace(config, model=replace(config.model, name=name)), weights=True
            )
            if source.fingerprint() == state.model_fingerprint:
                return source
    raise UserError(
        f"These adapters were trained on {state.model_locator}, which is gone or has changed. "
        "Give that model's new place as model.name."
    )

"""Where a run stands, as a checkpoint records it beside the tensors.

A resume goes on from this record. Those of earlier formats are brought up to date as they are read.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nemo_like.errors import UserError

FORMAT = 2
STATE = "state.json"
VALIDATION = "validation.json"  # Added to a checkpoint that was saved before its validation.

# A checkpoint of format 1 records what was derived for these, or what was then their default.
_FORMAT_1_DERIVED = {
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
    "algorithm.kv_cache_gb": 4.0,
    "optim.lr": 2e-5,
    "export.dtype": "source",
    "data.overlong": "truncate",
    "algorithm.minibatches": 1,
    "algorithm.epochs": 1,
}


@dataclass
class RunState:
    """All that a resume needs beside the tensors. Random streams follow from the seed and step."""

    data_fingerprint: str  # Of the training samples' tokens.
    model_fingerprint: str
    model_locator: str  # Where the frozen weights of a LoRA run were.
    settings: dict[str, Any]
    given: list[str] = field(default_factory=list)  # The keys that the user set.
    work_dir: str = "."  # What the settings' paths are relative to.
    data_files_digest: str | None = None  # Format 1 has none.
    model_commit: str | None = None  # Of a model from the hub.
    teacher_fingerprint: str | None = None
    teacher_commit: str | None = None
    reward_code: dict[str, str] = field(default_factory=dict)  # A digest for each reward.
    algorithm_code: str | None = None  # A digest of a user's own algorithm.
    run_id: str = ""  # The same in all the checkpoints of a run, and in no other run.
    wandb_id: str = ""
    step: int = 0
    position: int = 0  # Rows taken so far, over all epochs.
    pending: list[int] = field(default_factory=list)  # Rows that are drawn, and not yet taken.
    begun_epoch: dict[str, Any] | None = None  # The order of an epoch that a resume cut in two.
    updates: int = 0  # Adam's step count.
    skipped: int = 0
    skipped_in_a_row: int = 0
    unscored_steps: int = 0  # Steps in which no completion got a reward.
    last_metrics: dict[str, Any] = field(default_factory=dict)  # Restores a torn metrics line.
    validation_due: bool = False  # This step's validation has yet to finish.
    best: dict[str, Any] = field(default_factory=dict)  # "value", "step", and how it was scored.
    # Steps that were the best before the metric, its data or its rewards changed.
    kept_steps: list[int] = field(default_factory=list)


def read_state(folder: Path) -> RunState:
    try:
        fields = json.loads((folder / STATE).read_bytes())
        with suppress(FileNotFoundError, ValueError):  # The validation is then made again.
            fields |= json.loads((folder / VALIDATION).read_bytes())
        state = RunState(**fields)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"The state of {folder} cannot be read: {error}.") from None
    if not state.run_id:  # Format 1.
        state.run_id = state.wandb_id
        state.settings.setdefault("lora.tokens", [] if state.settings["lora.rank"] else None)
    return state


def agrees_with_format_1(key: str, saved: Any, value: Any, is_given: bool) -> bool:
    """Whether the command that gives a key `value` today would have saved `saved` in format 1."""
    if saved == value:
        return True
    if key in ("data.train", "data.validation") and "/data/bundled/" in str(saved):
        if key == "data.train" and value is None:
            return True  # The demo rows were then the default for every model.
        return Path(str(saved)).name == Path(str(value)).name  # The package may have moved.
    if is_given:
        return False
    return key in _FORMAT_1_DERIVED or (key, saved) in _FORMAT_1_DEFAULTS.items()


def write_state(folder: Path, state: RunState) -> None:
    (folder / STATE).write_text(json.dumps(asdict(state), indent=2))


def validation_text(state: RunState) -> str:
    """What a validation changes in the state, as the content of VALIDATION."""
    outcome = {"validation_due": False, "best": state.best, "kept_steps": state.kept_steps}
    return json.dumps(outcome, indent=2)

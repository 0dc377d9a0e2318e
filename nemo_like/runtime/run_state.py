"""Where a run stands, as a checkpoint records it. Earlier formats are brought up to date here."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nemo_like.errors import UserError

FORMAT = 2
STATE = "state.json"
VALIDATION = "validation.json"  # Added to a checkpoint that was saved before its validation.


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
    reward_code: dict[str, str] = field(default_factory=dict)  # A digest for each reward.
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
    best: dict[str, Any] = field(default_factory=dict)  # "value", "step", and what judged it.
    kept_steps: list[int] = field(default_factory=list)  # The best by judges no longer in use.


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


def write_state(folder: Path, state: RunState) -> None:
    (folder / STATE).write_text(json.dumps(asdict(state), indent=2))


def validation_text(state: RunState) -> str:
    """What a validation changes in the state, as the content of VALIDATION."""
    outcome = {"validation_due": False, "best": state.best, "kept_steps": state.kept_steps}
    return json.dumps(outcome, indent=2)

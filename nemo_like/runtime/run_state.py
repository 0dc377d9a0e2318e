"""Where a run stands, as a checkpoint's state.json records it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FORMAT = 1
_FILE = "state.json"


@dataclass
class RunState:
    """All that a resume needs beside the tensors. Random streams follow from the seed and step."""

    data_fingerprint: str
    model_fingerprint: str
    model_locator: str  # Where the frozen weights of a LoRA run were.
    settings: dict[str, Any]
    run_id: str = ""  # The same in all the checkpoints of a run, and in no other run.
    wandb_id: str = ""
    step: int = 0
    position: int = 0  # Rows taken so far, over all epochs.
    pending: list[int] = field(default_factory=list)  # The rest of the lookahead window.
    updates: int = 0  # Adam's step count.
    skipped: int = 0
    skipped_in_a_row: int = 0
    best: dict[str, Any] = field(default_factory=dict)  # "metric", "data", "value" and "step"


def read_state(folder: Path) -> RunState:
    state = RunState(**json.loads((folder / _FILE).read_text()))
    state.run_id = state.run_id or state.wandb_id
    return state


def write_state(folder: Path, state: RunState) -> None:
    (folder / _FILE).write_text(json.dumps(asdict(state), indent=2))

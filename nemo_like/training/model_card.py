"""The README.md of an export, which the hub shows as its model card.

Exports get published, so the card holds only numbers, our own words and a name from the hub, and
never a path. It is not among the export's recorded files, since users are meant to rewrite it.
"""

import hashlib
import os
from pathlib import Path

from huggingface_hub import ModelCardData

from nemo_like.runtime.durable import replace_text
from nemo_like.runtime.run_state import RunState
from nemo_like.runtime.versions import version

_SEAL = "<!-- An export replaces this card only while it is unedited: "


def write_model_card(folder: Path, state: RunState) -> None:
    """A card that the user has written or edited stays."""
    path = folder / "README.md"
    text = _sealed(_card(state))
    if os.path.lexists(path):
        if path.is_symlink() or not path.is_file():
            return
        existing = path.read_bytes().decode(errors="replace")
        if existing == text or existing != _sealed(existing.partition(_SEAL)[0]):
            return
    replace_text(path, text)


def _sealed(text: str) -> str:
    return f"{text}{_SEAL}{hashlib.sha256(text.encode()).hexdigest()[:12]} -->\n"


def _card(state: RunState) -> str:
    saved = state.settings
    algorithm = saved["algorithm.name"].rpartition(":")[2]  # A user's own is path/file.py:Class.
    base_model = saved["model.name"] if state.model_commit else None  # Only the hub's has a commit.
    metadata = ModelCardData(
        base_model=base_model,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["nemo-like", algorithm],
    )
    origin = f" from `{base_model}` (commit `{state.model_commit}`)" if base_model else ""
    weights = "all"
    if saved["lora.rank"]:
        weights = f"LoRA of rank {saved['lora.rank']}, merged in; `adapter/` holds it apart"
    facts = {
        "Algorithm": f"`{algorithm}`",
        "Steps": state.step,
        "Batch size": saved["trainer.batch_size"],
        "Learning rate": f"{saved['optim.lr']:g}, {saved['optim.schedule']}",
        "Trained weights": weights,
        "Precision in training": saved["precision"],
    }
    if state.best.get("step") == state.step:
        facts[f"Best `{state.best['metric']}`"] = f"{state.best['value']:.4f}"
    lines = [
        *("---", metadata.to_yaml(), "---", "", "# Model card", ""),
        f"This model was trained{origin} and exported by nemo-like {version('nemo-like')}.",
        "It loads with `AutoModelForCausalLM.from_pretrained`.",
        *("", "| Training | |", "|---|---|"),
        *(f"| {name} | {value} |" for name, value in facts.items()),
    ]
    return "\n".join(lines) + "\n\n"

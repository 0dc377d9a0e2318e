"""The model that a run starts from: a local folder, fetched from the hub if need be."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from nemo_like.config import ModelConfig
from nemo_like.errors import UserError
from nemo_like.models.families import FAMILIES, Architecture, describe, require_supported
from nemo_like.models.tiny import tiny_model
from nemo_like.models.weight_files import WeightFiles, has_weights

_ROPE_NUMBERS = (
    *("rope_theta", "factor", "original_max_position_embeddings", "attention_factor"),
    *("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow"),
)
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


@dataclass(frozen=True)
class ModelSource:
    name: str
    folder: Path
    hf_config: PreTrainedConfig
    architecture: Architecture
    trust_remote_code: bool = False

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """None for a folder without one, which can still train on token ids."""
        if not any(self.folder.glob("tokenizer*")):
            return None
        try:
            return AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=self.trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise UserError(
                f"model.name={self.name}: cannot load its tokenizer: {error} If it needs code of "
                "its own, set model.trust_remote_code=true."
            ) from None

    @property
    def locator(self) -> str:
        """A name that finds this model from any working directory."""
        return str(self.folder) if Path(self.name).expanduser().exists() else self.name

    def generation_settings(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return _read_json(path) if path.exists() else {}

    def eos_ids(self) -> list[int]:
        """Every id that the model's own files name as an end."""
        ids: list[int] = []
        for value in (self.generation_settings().get("eos_token_id"), self.hf_config.eos_token_id):
            if value is not None:
                ids += value if isinstance(value, list) else [value]
        return list(dict.fromkeys(ids))

    def weights(self) -> WeightFiles:
        return WeightFiles(self.folder, self.architecture)

    def fingerprint(self) -> str:
        """Tells models apart wherever they lie, by their settings and each tensor's first rows.

        Checkpoints store it, so the recipe cannot change.
        """
        files, digest = self.weights(), hashlib.sha256()
        rope = self.hf_config.rope_parameters
        model, numbers = self.architecture, [rope.get(key) or 0 for key in _ROPE_NUMBERS]
        numbers += [model.norm_eps, model.experts_per_token, model.normalises_routing]
        digest.update(f"{rope['rope_type']} {list(map(float, numbers))}".encode())
        for name, shape in sorted(self.architecture.tensor_shapes().items()):
            digest.update(f"{name} {shape}".encode())
            digest.update(files.read(name, (slice(0, 4),)).view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()


def open_model(
    config: ModelConfig, cache_dir: Path, *, weights: bool, hub_cache: Path | None = None
) -> ModelSource:
    """Find and check the model. Its weights are downloaded only if `weights` is set."""
    name = config.name
    folder = Path(name).expanduser().absolute()
    if not (folder / "config.json").exists():
        if name == "tiny":
            folder = tiny_model(cache_dir)
        elif folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise UserError(
                f"model.name={name}: there is no {folder / 'config.json'}. "
                "Give a Hugging Face model folder, or a hub name such as org/model."
            )
        else:
            folder = _from_hub(name, weights, config.trust_remote_code, hub_cache)
    declared = _read_json(folder / "config.json")
    require_supported("model_type", declared.get("model_type"), tuple(FAMILIES))
    for architecture in declared.get("architectures") or []:
        if not architecture.endswith("ForCausalLM"):
            raise UserError(f"model.name={name} is a {architecture}. Use a ForCausalLM model.")
    try:
        hf_config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers' validation has no common error class.
        raise UserError(f"model.name={name}: transformers refuses config.json: {error}") from None
    source = ModelSource(name, folder, hf_config, describe(hf_config), config.trust_remote_code)
    if weights:
        source.weights()
    return source


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"model.name: cannot read {path}: {error}") from None


def _from_hub(name: str, weights: bool, code: bool, cache: Path | None) -> Path:
    patterns = _SMALL_FILES + ["model*.safetensors"] * weights + ["*.py"] * code
    download = partial(snapshot_download, name, allow_patterns=patterns, cache_dir=cache)
    # The cache comes first: compute nodes may be offline, and a resume must find the same revision.
    with suppress(OSError, ValueError):
        folder = Path(download(local_files_only=True))
        described = (folder / "config.json").exists() and any(folder.glob("tokenizer*"))
        if (
            described
            and (has_weights(folder) or not weights)
            and (any(folder.glob("*.py")) or not code)
        ):
            return folder
    try:
        return Path(download())
    except hub_errors.GatedRepoError:
        cure = f"is gated. Accept its terms at huggingface.co/{name}, then run `hf auth login`."
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        cure = (
            "is neither a local folder nor a model on the hub. "
            "Check the spelling; for a private model run `hf auth login`."
        )
    except Exception as error:  # Network failures come from several HTTP libraries.
        cure = (
            f"is not in the Hugging Face cache and could not be downloaded "
            f"({str(error).strip().splitlines()[0]}). Check the name. For a node without a "
            "network, first run task=prepare on one that has it, or give a local folder."
        )
    raise UserError(f"model.name={name} {cure}")

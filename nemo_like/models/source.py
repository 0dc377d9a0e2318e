"""The model that a run starts from: a local folder, fetched from the hub if need be.

Everything that can be wrong with a model is found when it is opened, before any weights load.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from nemo_like.config.model import ModelConfig
from nemo_like.errors import UserError
from nemo_like.models.adapter_folder import AdapterFolder, merge, read_adapter
from nemo_like.models.architecture import Architecture
from nemo_like.models.derived import Derivation
from nemo_like.models.families import read_architecture
from nemo_like.models.files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    MERGE_REPORT,
    as_id_list,
    read_json,
)
from nemo_like.models.fingerprint import (
    derived_fingerprint,
    fingerprint,
    has_fingerprint,
    stored_digest,
)
from nemo_like.models.hub import HubModel
from nemo_like.models.skeleton import text_config
from nemo_like.models.structure import read_structure
from nemo_like.models.tensor_list import list_tensors
from nemo_like.models.tiny import tiny_model
from nemo_like.models.tokenizer import has_tokenizer, load_tokenizer
from nemo_like.models.vocabulary import add_tokens
from nemo_like.models.weight_files import WeightFiles
from nemo_like.models.weight_index import WeightIndex, index_weights, require_readable_weights

# How the names of transformers' classes with an LM head end. The second kind has a vision tower.
_GENERATING_CLASSES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


@dataclass(frozen=True)
class ModelSource:
    """A model folder that `open_model` has checked."""

    name: str  # As model.name gives it.
    folder: Path
    hf_config: PreTrainedConfig
    architecture: Architecture
    trust_remote_code: bool = False
    commit: str | None = None  # Only a hub model has one.
    cache_dir: Path | None = None
    local_path: str | None = None  # `name` as an absolute path, if it is a folder's.
    derivation: Derivation | None = None  # If `folder` is one that we have made, in the cache.

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Load a tokenizer, which the caller may change.

        It is None for a folder without one, which can still train on token ids.
        """
        if not has_tokenizer(self.folder):
            return None
        try:
            return load_tokenizer(self.folder, self.trust_remote_code)
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            raise UserError(
                f"model.name={self.name}: cannot load its tokenizer: {error} Check that its files "
                "are whole. If it needs code of its own, set model.trust_remote_code=true."
            ) from None

    @cached_property
    def shared_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Like `tokenizer`, but loaded once, as every checkpoint needs it. Do not change it."""
        return self.tokenizer()

    @property
    def locator(self) -> str:
        """A name that finds this model from any working directory."""
        return self.local_path or self.name

    @property
    def merged(self) -> "ModelSource | None":
        """If model.name is an adapter: the model that merging it gave, before any added tokens."""
        if self.derivation is None:
            return None
        return self if self.derivation.tensor_files else self.derivation.base.merged

    def share_lost_in_bf16(self) -> float | None:
        """How much of a merged adapter's update is lost when the weights are rounded to bf16."""
        if self.merged is None:
            return None
        return read_json(self.merged.folder / MERGE_REPORT)["lost_in_bf16"]

    def generation_settings(self) -> dict[str, Any]:
        return read_json(self.folder / GENERATION_CONFIG, missing_ok=True)

    def eos_ids(self) -> list[int]:
        """Every token id that the model's own files name as the end of a text."""
        in_generation_config = as_id_list(self.generation_settings().get("eos_token_id"))
        in_config = as_id_list(getattr(self.hf_config, "eos_token_id", None))
        in_config += as_id_list(getattr(text_config(self.hf_config), "eos_token_id", None))
        return list(dict.fromkeys(in_generation_config + in_config))

    @cached_property
    def weight_index(self) -> WeightIndex:
        return index_weights(self.folder, self.hf_config, self.architecture)

    def weights(self) -> WeightFiles:
        return WeightFiles(self.weight_index)

    def fingerprint(self) -> str:
        """Tells models apart by their settings and every byte of their tensors."""
        if self.derivation is not None:
            return derived_fingerprint(self.derivation)
        return fingerprint(self.hf_config, self.architecture, self.weight_index, self.cache_dir)

    @cached_property
    def untrained_digest(self) -> str | None:
        """A hash of the tensors that an export copies from these files, if there are any."""
        listed = list_tensors(self.weight_index, self.architecture)
        names = [name for name, tensor in listed.items() if tensor.is_untrained]
        return stored_digest(self.weight_index, names, self.cache_dir) if names else None

    def matches(self, saved: str) -> bool:
        """Whether this is the model whose fingerprint a checkpoint, of any format, holds."""
        if self.derivation is not None:
            return saved == self.fingerprint()
        index = self.weight_index
        return has_fingerprint(saved, self.hf_config, self.architecture, index, self.cache_dir)


def open_model(
    config: ModelConfig, cache_dir: Path, *, weights: bool, hub_cache: Path | None = None
) -> ModelSource:
    """Find and check the model. Its weights are downloaded and checked only if `weights` is set."""
    folder, commit = _find_folder(config, cache_dir, weights, hub_cache)
    local_path = str(folder) if Path(config.name).expanduser().exists() else None

    def opened(folder: Path, derivation: Derivation | None = None) -> ModelSource:
        hf_config = _read_config(config.name, folder)
        source = ModelSource(
            name=config.name,
            folder=folder,
            hf_config=hf_config,
            architecture=_read_architecture(hf_config, config.implementation),
            trust_remote_code=config.trust_remote_code,
            commit=commit,
            cache_dir=cache_dir,
            local_path=local_path,
            derivation=derivation,
        )
        return _with_checked_weights(source) if weights else source

    if (folder / ADAPTER_CONFIG).exists():
        adapter = read_adapter(config.name, folder)
        base = _open_base(adapter, config, cache_dir, weights, hub_cache)
        source = opened(*merge(adapter, base, weights))
    else:
        source = opened(folder)
    if not config.add_tokens:
        return source
    source = opened(*add_tokens(source, config.add_tokens, weights))
    assert source.shared_tokenizer is not None
    ids = as_id_list(source.shared_tokenizer.convert_tokens_to_ids(config.add_tokens))
    return replace(source, architecture=replace(source.architecture, added_tokens=tuple(ids)))


def _find_folder(
    config: ModelConfig, cache_dir: Path, weights: bool, hub_cache: Path | None
) -> tuple[Path, str | None]:
    """The folder that `config` names and, if it is from the hub, its commit."""
    folder = _local_folder(config.name, cache_dir)
    if folder is None:
        folder = HubModel(config, weights, hub_cache).snapshot()
        return folder, folder.name
    if config.revision is not None:
        raise UserError(
            f"model.revision={config.revision} chooses a commit on the hub, but "
            f"model.name={config.name} is a local model. Remove the one or change the other."
        )
    return folder, None


def _open_base(
    adapter: AdapterFolder,
    config: ModelConfig,
    cache_dir: Path,
    weights: bool,
    hub_cache: Path | None,
) -> ModelSource:
    name = adapter.settings["base_model_name_or_path"]
    is_local = Path(name).expanduser().exists()  # PEFT then ignores the revision.
    revision = None if is_local else adapter.settings.get("revision")
    config = replace(config, name=name, revision=revision, add_tokens=[])
    try:
        folder, _ = _find_folder(config, cache_dir, False, hub_cache)
        if (folder / ADAPTER_CONFIG).exists():
            raise UserError("it is an adapter too. Merge that one with PEFT.")
        return open_model(config, cache_dir, weights=weights, hub_cache=hub_cache)
    except UserError as error:
        cause = re.sub(r"model\.name(=|: )|model\.(?=revision)", "", str(error))
        raise adapter.refusal(
            f"its base {name} cannot be opened: {cause} The base is named by "
            f"base_model_name_or_path in {adapter.folder / ADAPTER_CONFIG}."
        ) from None


def _with_checked_weights(source: ModelSource) -> ModelSource:
    """Making the index checks the files. Only they tell whether the LM head is tied."""
    tied = source.weight_index.tied
    if tied == source.architecture.tied:
        return source
    architecture = replace(source.architecture, tied=tied)
    return _with_checked_weights(replace(source, architecture=architecture))


def _read_architecture(hf_config: PreTrainedConfig, implementation: str) -> Architecture:
    if implementation == "megatron":
        return read_architecture(hf_config)
    if implementation == "auto":
        with suppress(UserError):
            return read_architecture(hf_config)
    return read_structure(hf_config)


def _local_folder(name: str, cache_dir: Path) -> Path | None:
    """None for a hub name."""
    folder = Path(name).expanduser().absolute()
    if (folder / CONFIG).exists() or (folder / ADAPTER_CONFIG).exists():
        return folder
    if name == "tiny":
        return tiny_model(cache_dir)
    if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(
            f"model.name={name}: there is no {folder / CONFIG}. "
            "Give a Hugging Face model folder, or a hub name such as org/model."
        )
    return None


def _read_config(name: str, folder: Path) -> PreTrainedConfig:
    declared = read_json(folder / CONFIG)
    if declared.get("model_type") not in CONFIG_MAPPING:
        raise UserError(
            f"model.name={name}: config.json has model_type={declared.get('model_type')}, which "
            f"transformers {transformers.__version__} does not know, and a model's own code is "
            f"never run. {_cure_for_unknown_type(declared)}"
        )
    for architecture in declared.get("architectures") or []:
        is_causal_lm = architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        if not (is_causal_lm or architecture.endswith(_GENERATING_CLASSES)):
            raise UserError(f"model.name={name} is a {architecture}. Use a ForCausalLM model.")
    require_readable_weights(declared)
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers' validation has no common error class.
        raise UserError(f"model.name={name}: transformers refuses config.json: {error}") from None


def _cure_for_unknown_type(declared: dict[str, Any]) -> str:
    """Some releases give a type of their own to a model of a known class."""
    for model_type, class_name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if class_name in (declared.get("architectures") or []):
            return (
                f"It does know {class_name}. If the model is one, set "
                f'"model_type": "{model_type}" in the config.json of a local copy.'
            )
    return "Use one of the types in docs/model-types.md."

"""A hub model's files, all from one commit, in huggingface_hub's cache.

The cache comes first, because compute nodes may be offline. huggingface_hub decides on logins,
offline mode and retries.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)

from nemo_like.config.model import ModelConfig
from nemo_like.errors import UserError
from nemo_like.models.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    TOKENIZER,
    read_json,
)
from nemo_like.models.headers import has_weights, weight_paths
from nemo_like.models.tokenizer import has_tokenizer
from nemo_like.models.weight_index import require_readable_weights
from nemo_like.storage import locked

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
# A cache that from_pretrained filled has fewer files than we fetch. A tokenizer needs only these.
_TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*",
]
_VOCABULARY_FILES = ["tokenizer.model", "vocab.json", "merges.txt"]  # Without a tokenizer.json.


@dataclass(frozen=True)
class HubModel:
    """The model that `config` names on the hub, with or without its `weights`."""

    config: ModelConfig
    weights: bool
    cache: Path | None

    def snapshot(self) -> Path:
        """The model's folder in the cache, downloaded if need be. Its name is the commit."""
        folder = self._cached_or_downloaded()
        if self.weights and _lacks_processor(folder):
            logger.info(
                "%s has a vision or audio tower, but the cache has no processor for it, so an "
                "export will have none. To fetch it, run this before training: "
                "hf download %s --revision %s --include '*.json' --cache-dir %s",
                self.config.name,
                self.config.name,
                folder.name,
                self.cache or constants.HF_HUB_CACHE,
            )
        return folder

    def _cached_or_downloaded(self) -> Path:
        try:
            return self._cached_with_tokenizer() or self._download_in_turn()
        except UserError:
            raise
        except errors.HFValidationError as error:
            raise self._user_error(error) from None
        except Exception as error:  # Network failures come from several HTTP libraries.
            if folder := self._cached():  # It can still be planned for, or train on token ids.
                logger.info(
                    "Using only the cached files of %s: %s", self.config.name, _short_reason(error)
                )
                return folder
            raise self._user_error(error) from None

    def _download_in_turn(self) -> Path:
        """Of the ranks that share a cache, one asks the hub and the others find its files."""
        locks = Path(self.cache or constants.HF_HUB_CACHE) / ".locks"
        locks.mkdir(parents=True, exist_ok=True)
        with locked(locks / f"nemo-like--{self.config.name.replace('/', '--')}.lock"):
            return self._cached_with_tokenizer() or self._download()

    def _download(self) -> Path:
        name = self.config.name
        try:
            # snapshot_download could resolve the revision too, but gives up at the first 429.
            folder = self._cached_config_folder() or self._fetch(CONFIG).parent
        except errors.RemoteEntryNotFoundError:
            folder = self._fetch(ADAPTER_CONFIG).parent
        patterns = [*_SMALL_FILES, ADAPTER_WEIGHTS]  # Those also tell the vocabulary's size.
        if self.weights:  # Some are refused, before a long download.
            require_readable_weights(read_json(folder / CONFIG, missing_ok=True))
            patterns.append("model*.safetensors")
        if self.config.trust_remote_code:
            patterns.append("*.py")
        snapshot_download(name, revision=folder.name, allow_patterns=patterns, cache_dir=self.cache)
        # If the hub did not list the files, snapshot_download returns quietly, but this raises.
        get_cached_repo_tree(name, revision=folder.name, cache_dir=self.cache)
        if self.weights and not _has_own_weights(folder):  # The index names them in another way.
            shards = [str(path.relative_to(folder)) for path in weight_paths(folder)]
            snapshot_download(
                name, revision=folder.name, allow_patterns=shards, cache_dir=self.cache
            )
        return folder

    def _fetch(self, file: str) -> Path:
        config = self.config
        return Path(
            hf_hub_download(config.name, file, revision=config.revision, cache_dir=self.cache)
        )

    def _cached_config_folder(self) -> Path | None:
        for file in (CONFIG, ADAPTER_CONFIG):
            path = try_to_load_from_cache(self.config.name, file, self.cache, self.config.revision)
            if isinstance(path, str):
                return Path(path).parent
        return None

    def _cached_with_tokenizer(self) -> Path | None:
        folder = self._cached(also_needed=PROCESSOR_FILES)
        if folder is None or not has_tokenizer(folder):
            return None
        if self.config.trust_remote_code and not any(folder.glob("*.py")):
            return None
        return folder

    def _cached(self, also_needed: Sequence[str] = ()) -> Path | None:
        """None if the cache lacks the config, the wanted weights, or a part of the tokenizer."""
        folder = self._cached_config_folder()
        if folder is None or (self.weights and not _has_own_weights(folder)):
            return None
        needed = [CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS, *also_needed]
        if self.weights or has_tokenizer(folder):
            needed.append(GENERATION_CONFIG)
        if has_tokenizer(folder):
            needed += _TOKENIZER_FILES
            if not (folder / TOKENIZER).exists():
                needed += _VOCABULARY_FILES
        try:
            snapshot_download(
                self.config.name,
                revision=folder.name,
                allow_patterns=needed,
                cache_dir=self.cache,
                local_files_only=True,
            )
        except errors.IncompleteSnapshotError:
            return None
        return folder

    def _user_error(self, error: Exception) -> UserError:
        name = self.config.name
        if isinstance(error, errors.GatedRepoError):
            cure = f"is gated. Accept its terms at huggingface.co/{name}, then run `hf auth login`."
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            cure = (
                "is neither a local folder nor a model on the hub. "
                "Check the spelling; for a private model run `hf auth login`."
            )
        elif isinstance(error, errors.RevisionNotFoundError):
            cure = f"has no branch, tag or commit model.revision={self.config.revision}."
        elif isinstance(error, errors.RemoteEntryNotFoundError):
            cure = "has no config.json on the hub. Give a model in transformers' format."
        else:
            at = f" at model.revision={self.config.revision}" if self.config.revision else ""
            cure = (
                f"is not in the Hugging Face cache{at} and could not be downloaded "
                f"({_short_reason(error)}). Check the name. For a node without a network, first "
                "run task=prepare on one that has it, or give a local folder."
            )
        return UserError(f"model.name={name} {cure}")


def _has_own_weights(folder: Path) -> bool:
    if (folder / ADAPTER_CONFIG).exists():
        return (folder / ADAPTER_WEIGHTS).exists()
    return has_weights(folder)


def _lacks_processor(folder: Path) -> bool:
    """Loading only a model and its tokenizer leaves the processor's files on the hub."""
    config = read_json(folder / CONFIG, missing_ok=True)
    has_tower = config.get("vision_config") or config.get("audio_config")
    return bool(has_tower) and not any(folder.glob("*processor_config.json"))


def _short_reason(error: Exception) -> str:
    if isinstance(error, errors.CachedRepoTreeNotFoundError):
        return "the hub did not list its files"
    return str(error.__cause__ or error).strip().partition("\n")[0]

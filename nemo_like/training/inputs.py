"""Opening the model and the data that a config names.

Every task that reads them does so here, so task=prepare fills the very caches that training reads.
"""

import logging
import os
import re
from pathlib import Path

from nemo_like.config import Config
from nemo_like.config.algorithm import Needs, SamplingNeeds
from nemo_like.config.model import ModelConfig
from nemo_like.data.corpus import Corpus, prepare_corpus
from nemo_like.errors import UserError
from nemo_like.estimate.resolve import with_max_length
from nemo_like.models.architecture import Architecture
from nemo_like.models.skeleton import text_config
from nemo_like.models.source import ModelSource, open_model
from nemo_like.models.teacher import about_teacher, require_same_tokens

logger = logging.getLogger(__name__)

# The keys of config.json that ask for it. A classifier's head is no part of a language model.
_RANDOMNESS = re.compile(r"^(?!classifier|summary).*(dropout|pdrop|layerdrop|drop_path|jitter)")


def cache_folder(cache_dir: str | None) -> Path:
    """The folder that the setting `cache_dir` stands for."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nemo-like"
    return Path(cache_dir or default).expanduser().absolute()


def _hub_cache(cache_dir: str | None) -> Path | None:
    """Unless the user names a place, huggingface_hub chooses it."""
    return cache_folder(cache_dir) / "hub" if cache_dir else None


def load_source(model: ModelConfig, cache_dir: str | None, *, weights: bool) -> ModelSource:
    folder = cache_folder(cache_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cache_dir cannot be created ({error}). Choose another.") from None
    return open_model(model, folder, weights=weights, hub_cache=_hub_cache(cache_dir))


def load_teacher(config: Config, student: ModelSource) -> ModelSource | None:
    """The algorithm's teacher, if it has one, with its tokens checked and without its weights."""
    needs = config.algorithm.needs.teacher
    if needs is None:
        return None
    if not needs.name:
        raise UserError("algorithm.teacher is not set. Give a hub name or a model's folder.")
    model = ModelConfig(needs.name, needs.revision, trust_remote_code=student.trust_remote_code)
    with about_teacher():
        teacher = load_source(model, config.cache_dir, weights=False)
        require_same_tokens(teacher, student)
    return teacher


def with_weights(teacher: ModelSource, cache_dir: str | None) -> ModelSource:
    """They come from the commit whose tokens were checked."""
    model = ModelConfig(teacher.name, teacher.commit, trust_remote_code=teacher.trust_remote_code)
    with about_teacher():
        return load_source(model, cache_dir, weights=True)


def require_data(config: Config) -> None:
    if config.data.train is None and not (config.task == "eval" and config.data.validation):
        are_pairs = config.algorithm.needs.rows == "pairs"
        bundled = "'data.train=${bundled:pairs_train.jsonl}'" if are_pairs else "data=demo"
        raise UserError(
            f"data.train is not set, so there are no rows for model.name={config.model.name}. "
            f"Give a file, glob, folder or hub name, or {bundled} for the bundled rows."
        )


def load_corpus(config: Config, source: ModelSource, teacher: ModelSource | None = None) -> Corpus:
    require_data(config)
    needs = with_max_length(config, source.architecture).algorithm.needs
    context = source.architecture.context
    if needs.sampling:
        _require_room_for_prompts(needs.sampling, config.data.max_length, context)
    corpus = prepare_corpus(
        config.data,
        source,
        cache_folder(config.cache_dir),
        max_length=(config.data.max_length or context) - needs.new_tokens,
        rows=needs.rows,
        trains=config.task != "eval",
        hub_cache=_hub_cache(config.cache_dir),
        tools=config.algorithm.tool_schemas(),
    )
    for note in corpus.notes:
        logger.info(note)
    _check_context(corpus, needs, source.architecture, "model")
    if teacher is not None:
        _check_context(corpus, needs, teacher.architecture, "teacher")
    return corpus


def _check_context(corpus: Corpus, needs: Needs, model: Architecture, role: str) -> None:
    longest_row = int(corpus.train.lengths.max())
    if corpus.validation is not None:
        longest_row = max(longest_row, int(corpus.validation.lengths.max(initial=0)))
    longest = needs.longest_sample(longest_row)
    if longest <= model.context:
        return
    finding = f"Samples reach {longest} tokens, beyond the {role}'s context of {model.context}."
    if model.context_is_limit:
        cure = f"Use data.max_length={model.context} or less"
        if needs.new_tokens >= model.context:
            cure += ", and an algorithm.max_new_tokens below that"
        raise UserError(f"{finding} This {role} has no fixed positions beyond that. {cure}.")
    logger.info(finding)


def note_dropout(source: ModelSource) -> None:
    """The layers train in eval mode, as randomness would make the result depend on the layout."""
    asked = []
    for key, value in text_config(source.hf_config).to_dict().items():
        if _RANDOMNESS.search(key) and isinstance(value, float) and value > 0:
            asked.append(f"{key}={value:g}")
    if asked:
        logger.info(
            "Training uses no dropout or jitter, though config.json has %s.", ", ".join(asked)
        )


def _require_room_for_prompts(
    sampling: SamplingNeeds, max_length: int | None, context: int
) -> None:
    if sampling.max_new_tokens is None or (max_length or context) > sampling.max_new_tokens:
        return
    setting = f"{sampling.max_new_tokens_key}={sampling.max_new_tokens}"
    if max_length:
        raise UserError(
            f"data.max_length={max_length} bounds prompt and completion together, and leaves no "
            f"room beside {setting}. Raise the one or lower the other."
        )
    raise UserError(
        f"{setting} leaves no room for a prompt in the model's context of {context}. Lower it."
    )

"""The `data` keys, and the reading of the entries of `data.train` and `data.validation`.

An entry may be a path or a mapping, alone or in a list. Hydra cannot type that, so the entries are
checked here, and the rest of the program sees only a list of `Source`.
"""

import codecs
import math
import re
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from nemo_like.config.fields import setting
from nemo_like.errors import UserError

PROMPT_FIELD = "{prompt}"  # In data.prompt_format. No other brace means anything there.


@dataclass(frozen=True)
class ColumnsConfig:
    """What your data calls each column, if it is not recognised. See docs/data.md#row-shapes."""

    messages: str | None = setting(None, "The column that holds a chat's messages.")
    prompt: str | None = setting(
        None, "The column that holds a prompt: messages, or text that gets no template."
    )
    completion: str | None = setting(None, "The column that holds the prompt's completion.")
    question: str | None = setting(None, "The column that holds a user's turn.")
    context: str | None = setting(
        None, "The column that is added to the user's turn, after a blank line."
    )
    answer: str | None = setting(
        None,
        "The column that holds the reply to the user's turn. In GRPO, rewards get it as `answer`.",
    )
    chosen: str | None = setting(None, "The column that holds a pair's preferred reply.")
    rejected: str | None = setting(None, "The column that holds a pair's other reply.")
    text: str | None = setting(None, "The column that holds plain text.")
    system: str | None = setting(None, "The column that holds a system message.")
    tools: str | None = setting(None, "The column that holds the schemas of tools.")


@dataclass(frozen=True)
class Source:
    """One entry of `data.train` or `data.validation`."""

    path: str
    name: str = ""
    weight: float | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    columns: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class DataConfig:
    """Where rows come from, and how they become samples. See docs/data.md and docs/chats.md."""

    # A path or hub name, a mapping of Source's fields, or a list of either.
    train: Any = setting(
        "${bundled:demo_train.jsonl}",
        "The training rows: a file, a glob, a folder or a name on the hub. A list of them makes a "
        "mixture, and an entry may be a mapping with options (docs/data-sources.md#mixtures).",
        automatic="the bundled rows with a `model=` preset; otherwise you must set it",
    )
    validation: Any = setting(
        None,
        "The validation rows, given in the same way as `data.train`. They are scored before "
        "training and at the end.",
    )
    validation_fraction: float = setting(
        0.0,
        "The share of each training source that is held out for validation, in place of "
        "`data.validation`.",
        low=0,
        high=0.99,
    )
    seed: int = setting(
        0,
        "This chooses the held-out rows, and the rows that a mixture repeats once more than the "
        "others.",
        low=0,
        high=2**32 - 1,
    )
    max_length: int | None = setting(
        None,
        "The most tokens in a sample. In GRPO it bounds the prompt and the completion together.",
        low=2,
        automatic="the model's context",
    )
    overlong: str = setting(
        "auto",
        "What happens to a row that is too long. `auto` is `truncate` if you set "
        "`data.max_length`, and otherwise `split`, which splits plain text and refuses other "
        "rows (docs/chats.md#lengths).",
        choices=["auto", "truncate", "split", "drop", "error"],
    )
    bad_rows: str = setting(
        "error",
        "Whether a row that cannot be used stops the run or is skipped (docs/data.md#bad-rows).",
        choices=["error", "skip"],
    )
    shuffle: bool = setting(
        True,
        "Whether each epoch has a new random order. If false, the steps take the rows in the "
        "order of the files.",
    )
    encoding: str = setting(
        "utf-8",
        "The encoding, such as `cp1252`, of text files that are neither UTF-16 nor UTF-32 and "
        "have no byte order mark.",
    )
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    template: str | None = setting(
        None,
        "The chat template: a Jinja file, `chatml`, `chatml_tools` or `plain`.",
        automatic="the model's",
    )
    # OmegaConf cannot merge into an optional dict, so the type is left open.
    template_args: Any = setting(
        None,
        "A mapping of variables for the template, such as `'{enable_thinking:false}'`. A row's "
        "own `chat_template_kwargs` win over it.",
    )
    system_prompt: str | None = setting(None, "The system message for chats that have none.")
    prompt_format: str | None = setting(
        None,
        "Text that wraps the prompt's last user message, or a text prompt, which takes the place "
        "of `{prompt}` in it (docs/data.md#wrapping-the-prompt).",
    )
    prompt_suffix: str | None = setting(
        None,
        "Text that is added to the prompt's last user message, or to a text prompt, with no space "
        "between.",
    )
    split_turns: bool = setting(
        False,
        "Whether SFT makes one sample for each assistant turn, even where the template does not "
        "need that.",
    )
    workers: int | None = setting(
        None,
        "The number of processes that tokenise. Outside Linux there is only one.",
        low=1,
        automatic="the usable cores, up to 16",
    )

    @property
    def validates(self) -> bool:
        return bool(self.validation or self.validation_fraction)

    def sources(self, key: str) -> list[Source]:
        """The entries of `train` or `validation`, each with a name of its own."""
        entries = getattr(self, key) or []
        if not isinstance(entries, list):
            entries = [entries]
        columns = {ours: theirs for ours, theirs in asdict(self.columns).items() if theirs}
        sources = [_parse_source(f"data.{key}", entry, columns) for entry in entries]
        return _with_distinct_names(sources)

    def check(self) -> None:
        """Refuse settings that are malformed, or that contradict each other."""
        self._check_training_sources()
        self._check_validation_sources()
        if not isinstance(self.template_args, dict | None):
            raise UserError("data.template_args must be a mapping, as {enable_thinking:false} is.")
        if self.prompt_format is not None and PROMPT_FIELD not in self.prompt_format:
            raise UserError(
                f"data.prompt_format has no {PROMPT_FIELD}, so every prompt would be lost. Write "
                f"it where the prompt belongs: 'data.prompt_format=\"Solve this: {PROMPT_FIELD}\"'."
            )
        self._check_encoding()

    def _check_training_sources(self) -> None:
        sources = self.sources("train")
        # None is allowed here, because not every task needs rows. One that does asks for them.
        if not sources and self.train is not None:
            raise UserError("data.train is empty. Give a file, glob, folder or hub name.")
        has_weight = [source.weight is not None for source in sources]
        if any(has_weight) and not (all(has_weight) and len(sources) > 1):
            raise UserError(
                "data.train: weights are shares of a mixture. Give one to each of several "
                "sources, or to none."
            )

    def _check_validation_sources(self) -> None:
        if any(source.weight is not None for source in self.sources("validation")):
            raise UserError("data.validation scores each row once. Remove its weights.")
        if self.validation and self.validation_fraction:
            raise UserError(
                "data.validation and data.validation_fraction are both set. "
                "Use data.validation=null or data.validation_fraction=0."
            )

    def _check_encoding(self) -> None:
        try:
            # Python also has codecs that are not for text, such as base64. Encoding refuses those.
            "".encode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise UserError(
                f"data.encoding={self.encoding} is unknown. Use a name such as cp1252 or gbk."
            ) from None


def _parse_source(key: str, entry: Any, default_columns: dict[str, str]) -> Source:
    options = {"path": entry}
    if isinstance(entry, dict):
        options = _without_none(entry)
    _require_fields(key, options, Source)
    weight = options.pop("weight", None)
    columns = options.pop("columns", default_columns)
    _require_fields(f"{key}: columns", columns, ColumnsConfig)

    is_nested = any(isinstance(value, list | dict) for value in options.values())
    if not options.get("path") or is_nested:
        raise UserError(f"{key}: {entry} needs one path, such as {{path:rows.jsonl}}.")
    if weight is not None and not (type(weight) in (int, float) and 0 < weight < math.inf):
        raise UserError(f"{key}: weight={weight} is out of range. Use a number above 0.")

    texts = _as_texts(options)
    texts.setdefault("name", texts.get("subset") or _name_from_path(texts["path"]))
    return Source(**texts, weight=weight, columns=_as_texts(_without_none(columns)))


def _without_none(mapping: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if value is not None}


def _as_texts(mapping: dict[str, Any]) -> dict[str, str]:
    """YAML reads a name such as 2024 as a number."""
    return {name: str(value) for name, value in mapping.items()}


def _name_from_path(path: str) -> str:
    stem = Path(path).name.split(".")[0]
    return re.sub(r"\W+", "_", stem).strip("_") or "source"


def _with_distinct_names(sources: list[Source]) -> list[Source]:
    """Sources that share a name each get their place in the list after it."""
    names = [source.name for source in sources]
    renamed = []
    for number, source in enumerate(sources, 1):
        if names.count(source.name) > 1:
            source = replace(source, name=f"{source.name}_{number}")
        renamed.append(source)
    return renamed


def _require_fields(key: str, given: Any, schema: type) -> None:
    known = [item.name for item in fields(schema)]
    if not isinstance(given, dict) or not set(given) <= set(known):
        raise UserError(f"{key}: {given} must be a mapping with keys among {', '.join(known)}.")

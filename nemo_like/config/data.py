"""The `data` settings. docs/data.md and docs/chats.md explain each key."""

import codecs
import math
import re
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from nemo_like.config.fields import bounded, one_of
from nemo_like.errors import UserError


@dataclass
class ColumnsConfig:
    """What the user's data calls each of these."""

    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None
    question: str | None = None
    context: str | None = None
    answer: str | None = None
    text: str | None = None
    system: str | None = None
    tools: str | None = None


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


@dataclass
class DataConfig:
    # A path or hub name, a mapping of Source's fields, or a list of either.
    train: Any = "${bundled:demo_train.jsonl}"
    validation: Any = None
    validation_fraction: float = bounded(0.0, 0, 0.99)
    seed: int = bounded(0, 0, 2**32 - 1)
    max_length: int | None = bounded(None, 2)
    overlong: str = one_of("auto", "truncate", "split", "drop", "error")
    bad_rows: str = one_of("error", "skip")
    shuffle: bool = True
    encoding: str = "utf-8"
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    template: str | None = None
    template_args: Any = None  # A mapping. OmegaConf cannot merge into an optional dict.
    system_prompt: str | None = None
    prompt_suffix: str | None = None
    split_turns: bool = False
    workers: int | None = bounded(None, 1)

    @property
    def validates(self) -> bool:
        return bool(self.validation or self.validation_fraction)

    def sources(self, key: str) -> list[Source]:
        """The entries of `train` or `validation`, each with a name of its own."""
        value = getattr(self, key) or []
        columns = {ours: theirs for ours, theirs in asdict(self.columns).items() if theirs}
        entries = value if isinstance(value, list) else [value]
        sources = [_source(f"data.{key}", entry, columns) for entry in entries]
        names = [source.name for source in sources]
        return [
            replace(source, name=f"{source.name}_{number}")
            if names.count(source.name) > 1
            else source
            for number, source in enumerate(sources, 1)
        ]

    def check(self) -> None:
        """Refuse settings that contradict each other."""
        weighted = [source.weight is not None for source in self.sources("train")]
        if not weighted and self.train is not None:  # A task that needs rows asks for them.
            raise UserError("data.train is empty. Give a file, glob, folder or hub name.")
        if any(weighted) and not (all(weighted) and len(weighted) > 1):
            raise UserError(
                "data.train: weights are shares of a mixture. Give one to each of several "
                "sources, or to none."
            )
        if any(source.weight is not None for source in self.sources("validation")):
            raise UserError("data.validation scores each row once. Remove its weights.")
        if self.validation and self.validation_fraction:
            raise UserError(
                "data.validation and data.validation_fraction are both set. "
                "Use data.validation=null or data.validation_fraction=0."
            )
        if not isinstance(self.template_args, dict | None):
            raise UserError("data.template_args must be a mapping, as {enable_thinking:false} is.")
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise UserError(
                f"data.encoding={self.encoding} is unknown. Use a name such as cp1252 or gbk."
            ) from None


def _source(key: str, entry: Any, columns: dict[str, str]) -> Source:
    given = entry if isinstance(entry, dict) else {"path": entry}
    given = {name: value for name, value in given.items() if value is not None}
    _require_fields(key, given, Source)
    weight, columns = given.pop("weight", None), given.pop("columns", columns)
    _require_fields(f"{key}: columns", columns, ColumnsConfig)
    if not given.get("path") or any(isinstance(value, list | dict) for value in given.values()):
        raise UserError(f"{key}: {entry} needs one path, such as {{path:rows.jsonl}}.")
    if weight is not None and not (type(weight) in (int, float) and 0 < weight < math.inf):
        raise UserError(f"{key}: weight={weight} is out of range. Use a number above 0.")
    texts = {name: str(value) for name, value in given.items()}
    stem = re.sub(r"\W+", "_", Path(texts["path"]).name.split(".")[0]).strip("_")
    texts.setdefault("name", texts.get("subset") or stem or "source")
    columns = {ours: str(theirs) for ours, theirs in columns.items() if theirs is not None}
    return Source(**texts, weight=weight, columns=columns)


def _require_fields(key: str, given: Any, schema: type) -> None:
    known = [item.name for item in fields(schema)]
    if not isinstance(given, dict) or not set(given) <= set(known):
        raise UserError(f"{key}: {given} must be a mapping with keys among {', '.join(known)}.")

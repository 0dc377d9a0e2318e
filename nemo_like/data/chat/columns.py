"""A row under our column names, whatever the user's file calls them."""

import reprlib
from collections.abc import Mapping
from typing import Any

from nemo_like.data.readers.rows import (
    KNOWN_COLUMNS,
    SHAPE_COLUMNS,
    Row,
    RowError,
    normalise_name,
    parse_cell,
)

# The shape that naming a column asks for.
_IMPLIED = {"completion": "prompt", "context": "question"}
_SPARSE = ("context", "system", "tools")  # Rows may go without these.


class RowColumns:
    """Remembers the columns that were read, so that the others can be reported."""

    def __init__(self, row: Row, columns: Mapping[str, str] | None = None) -> None:
        self._row: Row = {}
        for name, value in row.items():
            ours = normalise_name(name) if normalise_name(name) in KNOWN_COLUMNS else name.strip()
            self._row[name if ours in row or ours in self._row else ours] = value
        self._unread, self._asked = set(self._row), set[str]()
        self._named = columns or {}
        self._nested: Row = {}  # The values that dotted names lead to.
        self.absent: list[str] = []  # The named columns that the row goes without.
        self._theirs = {ours: self._find(ours, theirs) for ours, theirs in self._named.items()}
        self._spare = {
            normalise_name(name): name for name in self._row if name not in self._theirs.values()
        }

    def _find(self, ours: str, theirs: str) -> str:
        try:
            column, value = _look_up(self._row, theirs)
        except LookupError as error:
            if ours in _SPARSE:
                self.absent.append(theirs)
                return theirs
            raise RowError(
                f"the row has no `{theirs}`, which is named as the column of the {ours}. "
                f"Its keys are {self._keys()}{error}."
            ) from None
        if normalise_name(column) == normalise_name(theirs):
            return column
        self._nested[theirs] = value
        self._unread.discard(column)
        return theirs

    def _keys(self) -> str:
        keys = [key if self.peek(key) is not None else f"{key} (blank)" for key in self._row]
        return str(keys[:20])

    def peek(self, name: str) -> Any:
        """A null counts as a missing key: files that mix shapes are often exported that way."""
        value = self._nested.get(name, self._row.get(name))
        return None if value != value else value

    def is_named(self, *names: str) -> bool:
        """Whether the user said which column holds one of these."""
        return any(name in self._named for name in names)

    def leading(self) -> str | None:
        """The column that decides the row's shape."""
        named = [_IMPLIED.get(name, name) for name in self._named]
        choices = [name for name in SHAPE_COLUMNS if name in named] or SHAPE_COLUMNS
        for name in choices:
            if self.peek(self._theirs.get(name, name)) is not None:
                return name
        return None

    def unknown_shape(self) -> RowError:
        return RowError(
            f"the row has no known shape: its keys are {self._keys()}. Give it `messages`, "
            "`prompt`, `instruction`, `question`, `text` or `input_ids`, or name your columns: "
            "data.columns.question=NAME data.columns.answer=NAME."
        )

    def read(self, *names: str) -> Any:
        """The first of these that the row has. A column that the user named stands alone."""
        for name in [self._theirs[name] for name in names if name in self._theirs][:1] or names:
            if (value := self.peek(name)) is not None:
                self._unread.discard(name)
                return value
        return None

    def take(self, name: str) -> Any:
        """Read a column that rewards get in another form."""
        self._asked.add(self._theirs.get(name, name))
        return self.read(name)

    def spare(self) -> Row:
        """The filled columns that the user gave no meaning to, under their folded names."""
        values = {folded: self.peek(name) for folded, name in self._spare.items()}
        return {name: value for name, value in values.items() if value not in (None, "", [])}

    def mark_read(self, folded: str) -> None:
        self._unread.discard(self._spare[folded])

    def others(self) -> Row:
        others = {name: value for name, value in self._row.items() if name not in self._asked}
        if "answer" in self._theirs:
            others["answer"] = self.peek(self._theirs["answer"])
        return others

    def unread(self) -> list[str]:
        return [name for name in self._unread if self.peek(name) not in (None, "", [])]


def _look_up(holder: Row, path: str) -> tuple[str, Any]:
    """The key of `holder` at which `path` starts, and the value at which it ends.

    A key may itself hold dots, so the longest that fits is taken. A LookupError's text says what
    was found on the way.
    """
    steps = path.split(".")
    for length in range(len(steps), 0, -1):
        name, rest = ".".join(steps[:length]), ".".join(steps[length:])
        alike = [key for key in holder if normalise_name(str(key)) == normalise_name(name)]
        if not alike:
            continue
        key = name if name in alike else alike[0]
        if not rest:
            return key, holder[key]
        inner = parse_cell(holder[key])
        if isinstance(inner, list):
            inner = {str(index): item for index, item in enumerate(inner)}
        if not isinstance(inner, dict):
            raise LookupError(f", and `{key}` is {reprlib.repr(inner)}")
        try:
            return key, _look_up(inner, rest)[1]
        except LookupError as error:
            raise LookupError(f", and those of `{key}` are {list(inner)[:20]}{error}") from None
    raise LookupError

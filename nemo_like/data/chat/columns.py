"""Reading a row by our column names, whatever the user's file calls them.

A name may differ in case or spacing, or `data.columns` may point to another column or into a nested
one. Reads are remembered, so that the user can be told which columns are not trained on.
"""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from nemo_like.data.readers.rows import (
    KNOWN_COLUMNS,
    SHAPE_COLUMNS,
    Row,
    RowError,
    normalise_name,
    parse_cell,
)

# Naming one of these columns in data.columns asks for the shape that has it.
_IMPLIED_SHAPE = {"completion": "prompt", "context": "question"}
_OPTIONAL = ("context", "system", "tools")  # A row may lack these, even if they are named.
_BLANK: tuple[Any, ...] = (None, "", [])


class RowColumns:
    """One row. `named` is data.columns: the user's name for each of ours."""

    def __init__(self, row: Row, named: Mapping[str, str]) -> None:
        self._row = _with_known_names(row)
        self._unread = set(self._row)
        self._taken: set[str] = set()
        self._nested: Row = {}  # The values that dotted names lead to.
        self.absent: list[str] = []  # The named columns that this row lacks.
        self._named: dict[str, str] = {}  # For each of our names, its key in this row.
        for our_name, user_name in named.items():
            self._named[our_name] = self._find(our_name, user_name)
        self._spare: dict[str, str] = {}  # The keys that are not named, by their normalised names.
        for name in self._row:
            if name not in self._named.values():
                self._spare[normalise_name(name)] = name

    def _find(self, our_name: str, user_name: str) -> str:
        """The name under which `peek` gives the column that the user named."""
        try:
            column, value = _look_up(self._row, user_name)
        except LookupError as error:
            if our_name in _OPTIONAL:
                self.absent.append(user_name)
                return user_name
            raise RowError(
                f"the row has no `{user_name}`, which is named as the column of the {our_name}. "
                f"Its keys are {self.describe_keys()}{error}."
            ) from None
        if normalise_name(column) == normalise_name(user_name):
            return column
        self._nested[user_name] = value
        self._unread.discard(column)
        return user_name

    def describe_keys(self) -> str:
        keys = []
        for key in list(self._row)[:20]:
            if self.peek(key) is None:
                key = f"{key} (blank)"
            keys.append(key)
        return str(keys)

    def peek(self, name: str) -> Any:
        """A column's value, without counting it as read. None if it is missing, null or NaN.

        Files that mix shapes are often exported with nulls for the columns of the other shapes.
        """
        value = self._nested.get(name, self._row.get(name))
        is_nan = value != value
        return None if is_nan else value

    def is_named(self, *names: str) -> bool:
        """Whether the user said which column holds one of these."""
        return not self._named.keys().isdisjoint(names)

    def first_present(self, names: Iterable[str]) -> str | None:
        """The row's own name for the first of these columns that it has, even if that is blank."""
        found = (self._named.get(name) or self._spare.get(name) for name in names)
        return next(filter(None, found), None)

    def shape_column(self) -> str | None:
        """Our name for the column that decides the row's shape. Named columns come first."""
        asked_for = [_IMPLIED_SHAPE.get(name, name) for name in self._named]
        choices = [name for name in SHAPE_COLUMNS if name in asked_for] or SHAPE_COLUMNS
        for name in choices:
            if self.peek(self._named.get(name, name)) is not None:
                return name
        return None

    def unknown_shape(self) -> RowError:
        return RowError(
            f"the row has no known shape: its keys are {self.describe_keys()}. Give it "
            "`messages`, `prompt`, `instruction`, `question`, `text` or `input_ids`, or name your "
            "columns: data.columns.question=NAME data.columns.answer=NAME."
        )

    def read(self, *names: str) -> Any:
        """The first of these that the row has. If the user named one, only that one is read."""
        if named := [self._named[name] for name in names if name in self._named]:
            names = (named[0],)
        elif names[0] in _OPTIONAL:  # A `context` that is named as the system message is only that.
            names = tuple(name for name in names if name not in self._named.values())
        for name in names:
            if (value := self.peek(name)) is not None:
                self._unread.discard(name)
                return value
        return None

    def take(self, name: str) -> Any:
        """Read a column and keep it from rewards, which get it in another form."""
        self._taken.add(self._named.get(name, name))
        return self.read(name)

    def spare(self) -> Row:
        """The filled columns that the user gave no meaning to, under their normalised names."""
        spare = {}
        for normalised, name in self._spare.items():
            if (value := self.peek(name)) not in _BLANK:
                spare[normalised] = value
        return spare

    def mark_read(self, spare_name: str) -> None:
        self._unread.discard(self._spare[spare_name])

    def for_rewards(self) -> Row:
        """The columns that were not taken."""
        columns = {name: value for name, value in self._row.items() if name not in self._taken}
        if "answer" in self._named:
            columns["answer"] = self.peek(self._named["answer"])
        return columns

    def unread(self) -> list[str]:
        return [name for name in self._unread if self.peek(name) not in _BLANK]


def _with_known_names(row: Row) -> Row:
    """The row with `Question ` as `question`, unless that would hide another of its columns."""
    renamed: Row = {}
    for name, value in row.items():
        new_name = normalise_name(name)
        if new_name not in KNOWN_COLUMNS:
            new_name = name.strip()
        if new_name in row or new_name in renamed:
            new_name = name
        renamed[new_name] = value
    return renamed


def _look_up(holder: Row, path: str) -> tuple[str, Any]:
    """The key of `holder` at which `path` starts, and the value at which it ends.

    A key may itself hold dots, so the longest that fits is taken. A LookupError's text says what
    was found on the way.
    """
    steps = path.split(".")
    for length in range(len(steps), 0, -1):
        name = ".".join(steps[:length])
        rest = ".".join(steps[length:])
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

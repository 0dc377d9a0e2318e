"""Recognising a row's shape, and reducing it to a chat, plain text or token ids."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nemo_like.data.messages import Message, as_messages, as_objects, as_text, as_turns, is_text
from nemo_like.data.rows import KNOWN, LEADING, Note, Row, RowError, decoded, fold
from nemo_like.sample import IGNORE


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    trained: list[int]  # The indices of the assistant messages to train on.
    prompt_length: int  # The messages before the reply that GRPO holds back.
    tools: list[dict[str, Any]] | None
    template_args: dict[str, Any]
    columns: Row = field(repr=False)  # For rewards. The repr says what is trained.


@dataclass(frozen=True)
class Text:
    prompt: str | None  # None for a document, which is trained whole.
    completion: str | None
    columns: Row = field(repr=False)


@dataclass(frozen=True)
class Tokenised:
    input_ids: list[int]
    labels: list[int] | None
    columns: Row = field(repr=False)


Example = Chat | Text | Tokenised

# The shape that naming a column asks for.
_IMPLIED = {"completion": "prompt", "context": "question"}
_SPARSE = ("context", "system", "tools")  # Rows may go without these.


class Cells:
    """A row under our column names, which remembers the columns that were read."""

    def __init__(self, row: Row, columns: Mapping[str, str] | None = None) -> None:
        self._row: Row = {}
        for name, value in row.items():
            ours = fold(name) if fold(name) in KNOWN else name.strip()
            self._row[name if ours in row or ours in self._row else ours] = value
        self._unread, self._asked = set(self._row), set[str]()
        self._named = columns or {}
        self.absent: list[str] = []  # The named columns that the row goes without.
        self._theirs = {ours: self._find(ours, theirs) for ours, theirs in self._named.items()}

    def _find(self, ours: str, theirs: str) -> str:
        alike = [name for name in self._row if fold(name) == fold(theirs)]
        if alike:
            return theirs if theirs in alike else alike[0]
        if ours not in _SPARSE:
            raise RowError(
                f"the row has no `{theirs}`, which is named as the column of the {ours}. "
                f"Its keys are {self._keys()}."
            )
        self.absent.append(theirs)
        return theirs

    def _keys(self) -> str:
        keys = [key if self._peek(key) is not None else f"{key} (blank)" for key in self._row]
        return str(keys[:20])

    def _peek(self, name: str) -> Any:
        """A null counts as a missing key: files that mix shapes are often exported that way."""
        value = self._row.get(name)
        return None if value != value else value

    def leading(self) -> str:
        named = [_IMPLIED.get(name, name) for name in self._named]
        choices = [name for name in LEADING if name in named] or LEADING
        for name in choices:
            if self._peek(self._theirs.get(name, name)) is not None:
                return name
        raise RowError(
            f"the row has no known shape: its keys are {self._keys()}. Give it `messages`, "
            "`prompt`, `instruction`, `question`, `text` or `input_ids`, or name your columns: "
            "data.columns.question=NAME data.columns.answer=NAME."
        )

    def read(self, *names: str) -> Any:
        """The first of these that the row has. A column that the user named stands alone."""
        for name in [self._theirs[name] for name in names if name in self._theirs][:1] or names:
            if (value := self._peek(name)) is not None:
                self._unread.discard(name)
                return value
        return None

    def take(self, name: str) -> Any:
        """Read a column that rewards get in another form."""
        self._asked.add(self._theirs.get(name, name))
        return self.read(name)

    def others(self) -> Row:
        others = {name: value for name, value in self._row.items() if name not in self._asked}
        if "answer" in self._theirs:
            others["answer"] = self._peek(self._theirs["answer"])
        return others

    def unread(self) -> list[str]:
        return [name for name in self._unread if self._peek(name) not in (None, "", [])]


def recognise(
    cells: Cells, note: Note = lambda remark: None, *, prompts: bool = False, template: str = ""
) -> Example | None:
    """None is a row with nothing to train on. `template` is the chat template's source."""
    for name in cells.absent:
        note(f"have no `{name}`")
    lead = cells.leading()
    value = cells.take(lead)
    if lead == "input_ids":
        return _tokenised(value, cells)
    if lead == "text":
        return Text(None, as_text(value, lead), cells.others())
    if lead == "prompt":
        return _prompt_and_completion(value, cells)
    if lead in ("instruction", "question", "input"):
        return _question_and_answer(lead, value, cells)
    return _chat([], as_messages(value, lead), cells)


def _prompt_and_completion(prompt: Any, cells: Cells) -> Example:
    cells.take("completion")
    completion = cells.read("completion", "response")
    if not isinstance(prompt, list) and not isinstance(completion, list):
        reply = None if completion is None else as_text(completion, "completion")
        return Text(as_text(prompt, "prompt"), reply, cells.others())
    replies = [] if completion is None else as_turns(completion, "completion", "assistant")
    chat = _chat(as_turns(prompt, "prompt", "user"), replies, cells)
    # An assistant message that ends a `prompt` is a prefill, which the model continues.
    return chat if replies else replace(chat, prompt_length=len(chat.messages))


def _question_and_answer(lead: str, question: Any, cells: Cells) -> Chat:
    context = cells.read("context", "input") if lead == "instruction" else cells.read("context")
    if context is not None and as_text(context, "context").strip():
        question = "\n\n".join(filter(None, [as_text(question, lead), str(context)]))
    if not str(question).strip():
        raise RowError(f"the row asks nothing: its `{lead}` is blank. Fill it in.")
    asked = _history(cells.read("history")) + as_turns(question, lead, "user")
    replies = ("answer", "output", "response")
    # Beside an instruction, `answer` is often the short form of `output`, meant for a reward.
    answer = cells.read(*(replies if lead == "question" else (*replies[1:], "answer")))
    # An answer of another type, such as a list of accepted ones, is only for a reward.
    return _chat(asked, as_turns(answer, "answer", "assistant") if is_text(answer) else [], cells)


def _history(value: Any) -> list[Message]:
    pairs = decoded(value) or []
    if not (isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs)):
        raise RowError(f"`history` is {reprlib.repr(value)}. Make it [[question, answer], ...].")
    return [
        {"role": role, "content": as_text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _chat(given: list[Message], taught: list[Message], cells: Cells) -> Chat:
    """The assistant's turns are trained in `taught` only."""
    messages = given + taught
    if given and taught:
        prompt_length = len(given)
    else:
        prompt_length = len(messages) - (messages[-1]["role"] == "assistant")
    if messages[0]["role"] != "system" and (system := cells.read("system", "system_prompt")):
        messages = [{"role": "system", "content": as_text(system, "system")}, *messages]
        prompt_length += 1
    trained = [
        index
        for index in range(len(messages) - len(taught), len(messages))
        if messages[index]["role"] == "assistant" and messages[index].get("weight", 1)
    ]
    tools = as_objects(cells.read("tools", "functions"), "tools") or None
    arguments = decoded(cells.read("chat_template_kwargs")) or {}
    if not isinstance(arguments, dict):
        raise RowError(f"`chat_template_kwargs` is {reprlib.repr(arguments)}. Make it an object.")
    return Chat(messages, trained, prompt_length, tools, arguments, cells.others())


def _tokenised(ids: Any, cells: Cells) -> Tokenised:
    keys = ("input_ids", "labels", "attention_mask")
    ids, labels, mask = lists = [decoded(value) for value in (ids, *map(cells.take, keys[1:]))]
    for key, value in zip(keys, lists, strict=True):
        if value is None:
            continue
        if not isinstance(value, list) or not set(map(type, value)) <= {int}:
            raise RowError(f"`{key}` is {reprlib.repr(value)}. Make it a flat list of integers.")
        if len(value) != len(ids):
            raise RowError(
                f"`{key}` has {len(value)} entries and `input_ids` has {len(ids)}. Give one for "
                f"each token; labels are unshifted, with {IGNORE} where nothing is trained."
            )
    if mask is not None:  # Samples are stored without padding.
        ids = [token for token, real in zip(ids, mask, strict=True) if real]
        labels = labels and [label for label, real in zip(labels, mask, strict=True) if real]
    if not ids:
        raise RowError("`input_ids` holds no token. Remove the row.")
    return Tokenised(ids, labels, cells.others())

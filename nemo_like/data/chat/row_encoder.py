"""From one row to its samples, its pair or its prompt.

This is where the `data` settings act on a row: the system prompt is added, the prompt is wrapped,
and a row that is too long is truncated, split, dropped or refused, with a note for the user.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from nemo_like.config.data import PROMPT_FIELD, DataConfig
from nemo_like.data.chat.columns import RowColumns
from nemo_like.data.chat.example_encoder import ExampleEncoder
from nemo_like.data.chat.examples import Chat, Example, PlainText, TokenIds, content_text
from nemo_like.data.chat.pairs import are_same, encode_pair, prompt_text, recognise_pair
from nemo_like.data.chat.row_shapes import recognise
from nemo_like.data.chat.tools import Tool
from nemo_like.data.readers.rows import Note, Row, RowError
from nemo_like.sample import IGNORE, Pair, Prompt, RowKind, Sample

_RAISE = "raise data.max_length to keep"
_MOST_COUNTED = 200_000  # Tokens past the limit. Counting more would only delay the refusal.


class OverlongError(RowError):
    """A row is refused for its length. data.bad_rows=skip does not skip it."""


@dataclass(frozen=True)
class EncodedRow:
    """What one row has become. A row that is dropped has no records."""

    records: Sequence[Sample | Pair | Prompt] = ()
    # The example as text. Copies of a row have the same one, whatever their file's format.
    origin: str = ""
    # In prompts, the columns that rewards get. In samples, those that are not trained on.
    other_columns: Sequence[str] = ()


@dataclass(frozen=True)
class RowEncoder:
    """Encodes the rows of one source."""

    config: DataConfig
    example_encoder: ExampleEncoder
    named_columns: dict[str, str]  # The source's data.columns.
    max_length: int
    rows: RowKind
    tools: list[Tool] | None = None  # In episodes, these are the tools of every prompt.

    @property
    def prompts(self) -> bool:
        return self.rows == "prompts"

    @property
    def identity(self) -> list[object]:
        """For the cache's key: everything but the files that can change the outcome."""
        config = self.config
        return [
            self.example_encoder.identity,
            self.named_columns,
            self.max_length,
            self.rows,
            config.bad_rows,
            config.encoding,
            config.template_args,
            config.system_prompt,
            config.prompt_format,
            config.prompt_suffix,
            config.split_turns,
            config.overlong,
            config.max_length is None,
            *([] if self.tools is None else [self.tools]),
        ]

    def encode(self, row: Row, note: Note) -> EncodedRow:
        columns = RowColumns(row, self.named_columns)
        template = self.example_encoder.template_text
        for name in columns.absent:
            note(f"have no `{name}`")
        if self.rows == "pairs":
            sides = recognise_pair(columns, note, template)
            # All pairs of one prompt are held out together, since they often share a reply.
            return EncodedRow(self._pairs(sides, note), prompt_text(sides[0]), columns.unread())
        example = recognise(columns, note, prompts=self.prompts, template=template)
        if example is None:  # A rejected reply of preference data.
            return EncodedRow()
        origin = content_text(example)
        example = self._with_additions(example, note)
        if not self.prompts:
            return EncodedRow(list(self._samples(example, note)), origin, columns.unread())
        prompt = self.example_encoder.prompt(example, note, self.max_length)
        if len(prompt.input_ids) <= self.max_length:
            return EncodedRow([prompt], origin, list(prompt.columns))
        if self._action(example) == "error":
            raise self._refusal(example)
        note(f"dropped, because they are longer than {self.max_length} tokens; {_RAISE} them")
        return EncodedRow()

    def _with_additions(self, example: Example, note: Note) -> Example:
        example = self._with_system_prompt(example, note)
        example = self._with_format(example)
        example = self._with_suffix(example, note)
        return self._with_tools(example, note)

    def _with_system_prompt(self, example: Example, note: Note) -> Example:
        if not self.config.system_prompt:
            return example
        if not isinstance(example, Chat):
            note("kept without data.system_prompt, because they are not chats")
            return example
        if not example.messages:  # Its only message was a rejected reply. It is refused later.
            return example
        if example.messages[0]["role"] in ("system", "developer"):
            note("kept with their own system message in place of data.system_prompt")
            return example
        return replace(
            example,
            messages=[{"role": "system", "content": self.config.system_prompt}, *example.messages],
            trained=[index + 1 for index in example.trained],
            prompt_length=example.prompt_length + 1,
        )

    def _with_format(self, example: Example) -> Example:
        if not (text := self.config.prompt_format):
            return example
        if self.prompts and isinstance(example, PlainText) and example.prompt is None:
            example = replace(example, prompt=example.completion, completion=None)  # All of it.
        if wrapped := _with_prompt(example, lambda prompt: text.replace(PROMPT_FIELD, prompt)):
            return wrapped
        raise RowError(
            "data.prompt_format wraps a user message or a text prompt, and the row has neither. "
            "Name its prompt's column in data.columns, or remove data.prompt_format."
        )

    def _with_suffix(self, example: Example, note: Note) -> Example:
        if not (suffix := self.config.prompt_suffix):
            return example
        if extended := _with_prompt(example, lambda prompt: prompt + suffix):
            return extended
        note("kept without data.prompt_suffix, because they have no prompt in text")
        return example

    def _with_tools(self, example: Example, note: Note) -> Example:
        if self.tools is None:
            return example
        if not isinstance(example, Chat):
            raise RowError(
                "tools and environments need a chat, and the row is plain text or token ids. Give "
                "it `messages` or a `question`, or name its column with data.columns.question."
            )
        if example.tools and example.tools != self.tools:
            note("kept with the tools of the algorithm's settings in place of their own")
        return replace(example, tools=self.tools or None)

    def _action(self, example: Example) -> str:
        """What becomes of this example if it is too long: truncate, split, drop or error."""
        action = self.config.overlong
        if action == "auto":
            action = "split" if self.config.max_length is None else "truncate"
        if action == "split" and (self.rows != "samples" or not _is_document(example)):
            return "error"
        return action

    def _samples(self, example: Example, note: Note) -> Iterator[Sample]:
        """A remark with `{samples}` in it is made once for each sample that it is about."""
        action = self._action(example)
        if action == "split":
            (document,) = self.example_encoder.samples(example, note, sys.maxsize)
            if len(document) > self.max_length:
                yield from self._split(document, note)
                return
            samples = [document]
        else:
            samples = []
            for sample in self.example_encoder.samples(example, note, self.max_length):
                if len(sample) > self.max_length and action == "error":
                    raise self._refusal(example)
                samples.append(sample)
        for sample in samples:
            if len(samples) > 1 and not self.config.split_turns:
                note("give {samples} samples, because the chat template rewrites earlier turns")
            kept, remark = self._fitted(sample, action)
            if remark and len(samples) > 1:
                note(f"give {{samples}} samples that are {remark}")
            elif remark:
                note(remark)
            if kept is not None:
                yield kept

    def _pairs(self, sides: Sequence[Example], note: Note) -> list[Pair]:
        """The row's one pair, or none if it is dropped."""
        sides = [self._with_additions(side, note) for side in sides]
        whole = encode_pair(self.example_encoder, sides, note, self.max_length)
        fitted = []
        truncation = None
        for side, sample in zip(sides, whole.sides, strict=True):
            action = self._action(side)
            if len(sample) > self.max_length and action == "error":
                raise self._refusal(side)
            kept, remark = self._fitted(sample, action)
            if kept is None:
                note(str(remark))
                return []
            fitted.append(kept)
            truncation = truncation or remark
        if truncation and are_same(*fitted):
            reason = f"their sides do not differ in the first {self.max_length} tokens"
            note(f"dropped, because {reason}; {_RAISE} them")
            return []
        if truncation:
            note(truncation)
        return [Pair(*fitted)]

    def _split(self, document: Sample, note: Note) -> Iterator[Sample]:
        """The parts overlap by one token, because a sample's first token is never a target."""
        limit = self.max_length
        for start in range(0, len(document) - 1, limit - 1):
            note(f"are split into {{samples}} samples of up to {limit} tokens")
            part = slice(start, start + limit)
            yield Sample(document.input_ids[part], document.labels[part])

    def _fitted(self, whole: Sample, action: str) -> tuple[Sample | None, str | None]:
        """The sample within the limit, if any of it is kept, and a remark for the user."""
        limit = self.max_length
        if len(whole) <= limit:
            if len(whole.target_positions):
                return whole, None
            return whole, "kept, but without a target, so they add nothing to the loss"
        if action == "drop":
            return None, f"dropped, because they are longer than {limit} tokens; {_RAISE} them"
        sample = Sample(whole.input_ids[:limit], whole.labels[:limit])
        if not len(sample.target_positions):
            reason = f"no target is in the first {limit} tokens"
            return None, f"dropped, because {reason}; {_RAISE} them"
        return sample, f"truncated to {limit} tokens; {_RAISE} them whole"

    def _refusal(self, example: Example) -> OverlongError:
        limit = self.max_length
        most_counted = limit + _MOST_COUNTED
        length = self._length(example, most_counted)
        count = f"more than {most_counted:,}" if length > most_counted else f"{length:,}"
        if self.config.max_length is not None:
            problem = f"there is room for {limit:,}. Raise data.max_length,"
        elif self.prompts:
            problem = (
                f"the model's context has room for {limit:,} beside a completion. Shorten the "
                "row, lower algorithm.max_new_tokens unless it is null,"
            )
        else:
            problem = (
                f"the model's context has room for {limit:,}. Shorten the row, "
                "set data.max_length to cut it there,"
            )
        return OverlongError(f"it has {count} tokens, and {problem} or set data.overlong=drop.")

    def _length(self, example: Example, max_tokens: int) -> int:
        """The length of the prompt or of the longest sample, for the message that refuses it."""
        if self.prompts:
            return len(self.example_encoder.prompt(example, _ignore_note, max_tokens).input_ids)
        if isinstance(example, Chat):  # As a rule, the last turn's sample is the longest.
            last_turn = replace(example, trained=example.trained[-1:])
            length = max(
                map(len, self.example_encoder.samples(last_turn, _ignore_note, max_tokens))
            )
            if length > self.max_length:
                return length
        return max(map(len, self.example_encoder.samples(example, _ignore_note, max_tokens)))


def _with_prompt(example: Example, change: Callable[[str], str]) -> Example | None:
    """With its last user message or its text prompt changed. None if it has neither."""
    if isinstance(example, PlainText) and not (example.prompt is None or example.is_implicit):
        return replace(example, prompt=change(example.prompt))
    if isinstance(example, Chat):
        messages = list(example.messages)
        for index in reversed(range(example.prompt_length)):
            if (message := messages[index])["role"] == "user":
                messages[index] = message | {"content": change(message["content"])}
                return replace(example, messages=messages)
    return None


def _ignore_note(remark: str) -> None:
    """The remarks about a row no longer matter once it is refused."""


def _is_document(example: Example) -> bool:
    """Whether it is trained whole. A part of any other row would lack its prompt."""
    if isinstance(example, TokenIds):
        return example.labels is None or IGNORE not in example.labels[1:]
    return isinstance(example, PlainText) and example.prompt is None

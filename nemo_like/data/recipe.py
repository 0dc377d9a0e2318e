"""One row's way to its records: shape, edits, tokens, and the limit on length."""

from dataclasses import dataclass, replace

from nemo_like.config import DataConfig
from nemo_like.data.dataset import Packed, pack, short_hash
from nemo_like.data.encoder import Encoder
from nemo_like.data.rows import Note, Row, RowError
from nemo_like.data.shapes import Cells, Chat, Example, Text, recognise
from nemo_like.sample import Prompt, Sample

_RAISE = "raise data.max_length to keep"


class Overlong(RowError):
    """Refused by data.overlong=error, whatever data.bad_rows says."""


@dataclass(frozen=True)
class Recipe:
    config: DataConfig
    encoder: Encoder
    columns: dict[str, str]
    max_length: int
    prompts: bool

    @property
    def identity(self) -> list[object]:
        """Everything but the files that can change the outcome."""
        names = "overlong bad_rows encoding template_args system_prompt prompt_suffix split_turns"
        settings = [getattr(self.config, name) for name in names.split()]
        return [self.encoder.identity, self.columns, self.max_length, self.prompts, settings]

    def records(self, row: Row, note: Note) -> tuple[list[Packed], list[str]]:
        """Also the row's other columns: those that rewards get, or those that SFT passes over."""
        cells = Cells(row, self.columns)
        example = recognise(cells)
        for name in cells.absent:
            note(f"have no `{name}`")
        origin = short_hash(repr(example).encode())
        example = self._with_suffix(self._with_system_prompt(example, note), note)
        if self.prompts:
            prompt = self.encoder.prompt(example, note)
            if not self._fits(prompt, note):
                return [], []
            return [pack(prompt, origin)], list(prompt.columns)
        samples = [self.encoder.sample(part, note) for part in self._turns(example)]
        fitted = [self._fitted(sample, note) for sample in samples]
        return [pack(sample, origin) for sample in fitted if sample is not None], cells.unread()

    def _with_system_prompt(self, example: Example, note: Note) -> Example:
        if not self.config.system_prompt:
            return example
        if not isinstance(example, Chat):
            note("kept without data.system_prompt, because they are not chats")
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

    def _with_suffix(self, example: Example, note: Note) -> Example:
        if not (suffix := self.config.prompt_suffix):
            return example
        if isinstance(example, Text) and example.prompt is not None:
            return replace(example, prompt=example.prompt + suffix)
        if isinstance(example, Chat):
            messages = list(example.messages)
            for index in reversed(range(example.prompt_length)):
                if (message := messages[index])["role"] == "user":
                    messages[index] = message | {"content": message["content"] + suffix}
                    return replace(example, messages=messages)
        note("kept without data.prompt_suffix, because they have no prompt in text")
        return example

    def _turns(self, example: Example) -> list[Example]:
        if not (self.config.split_turns and isinstance(example, Chat) and example.trained):
            return [example]
        return [
            replace(example, messages=example.messages[: index + 1], trained=[index])
            for index in example.trained
        ]

    def _fits(self, record: Sample | Prompt, note: Note) -> bool:
        length, limit = len(record.input_ids), self.max_length
        if length > limit and self.config.overlong == "error":
            raise Overlong(
                f"it has {length:,} tokens, and there is room for {limit:,}. "
                "Raise data.max_length, or set data.overlong=drop."
            )
        if length > limit:
            note(f"dropped, because they are longer than {limit} tokens; {_RAISE} them")
        return length <= limit

    def _fitted(self, whole: Sample, note: Note) -> Sample | None:
        limit = self.max_length
        if self.config.overlong != "truncate" and not self._fits(whole, note):
            return None
        sample = Sample(whole.input_ids[:limit], whole.labels[:limit])
        if not len(sample.target_positions):
            if len(whole.target_positions):
                note(f"dropped, because no target is in the first {limit} tokens; {_RAISE} them")
                return None
            note("kept, but without a target, so they add nothing to the loss")
        if len(whole) > limit:
            note(f"truncated to {limit} tokens; {_RAISE} them whole")
        return sample

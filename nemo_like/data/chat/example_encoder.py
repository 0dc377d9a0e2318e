"""Turning one example into samples or a prompt, with the model's tokenizer and template.

Each call is told how much `room` there is. What has more tokens than that is cut one token later,
so that the caller sees that it is too long, and a huge row costs little more than one that fits.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from nemo_like.config import DataConfig
from nemo_like.data.cache import digest
from nemo_like.data.chat.chat_encoder import EMPTY_REPLY, ChatEncoder
from nemo_like.data.chat.row_shapes import Chat, Example, Text, Tokenised
from nemo_like.data.chat.template import ChatTemplate
from nemo_like.data.chat.tokens import encode, starts_with
from nemo_like.data.readers.rows import Note, RowError
from nemo_like.errors import UserError
from nemo_like.models.source import ModelSource
from nemo_like.sample import IGNORE, Prompt, Sample, Tokens

_TEMPLATES = Path(__file__).parent / "templates"
_NO_REPLY = (
    "the row has no reply to train on. Give it an assistant message, a `completion` beside its "
    "`prompt`, or an `answer` or `output` beside its `question` or `instruction`. Or name the "
    "columns: data.columns.question=NAME data.columns.answer=NAME. "
    "Rows of prompts alone are for algorithm=grpo."
)


class ExampleEncoder:
    def __init__(self, source: ModelSource, config: DataConfig) -> None:
        self._config = config
        self._name = source.name
        self._vocab = source.architecture.vocab
        self._tokenizer = tokenizer = source.tokenizer()
        own_eos = [] if tokenizer is None else [tokenizer.eos_token_id]
        self._eos_ids = [token for token in (*own_eos, *source.eos_ids()) if token is not None]
        self.stop_ids = list(dict.fromkeys(source.eos_ids() + self._eos_ids))
        self.chat_template: str | dict[str, str] | None = None  # To export.
        self.end_of_turn: int | None = None
        self.template_text = ""  # The Jinja source of all the named templates.
        if tokenizer is not None and config.template:
            tokenizer.chat_template = _read_template(config.template)
        try:
            self.chat_template = self._template.for_export(config.system_prompt)
            self.template_text = self._template.text
            endings = self._template.endings
            assert tokenizer is not None
            added = tokenizer.get_added_vocab()
            self.end_of_turn = added[endings.reply]
            stop_ids = [*self.stop_ids, added[endings.reply], added[endings.call]]
            self.stop_ids = list(dict.fromkeys(stop_ids))
        except RowError as error:
            # Otherwise a template that cannot be used is reported by the first row that needs it.
            if config.template or config.template_args:
                key = f"template={config.template}" if config.template else "template_args"
                raise UserError(f"data.{key} cannot be used: {error}") from None
        for name in config.template_args or {}:
            assert tokenizer is not None
            if name in tokenizer.special_tokens_map:
                raise UserError(
                    f"data.template_args: a server takes `{name}` from the tokenizer, so it "
                    "cannot be set here. Write the token into a file for data.template."
                )
            is_name = str(name).isidentifier()
            if not (is_name and re.search(rf"\b{name}\b", self.template_text)):
                raise UserError(f"data.template_args: the chat template never reads `{name}`.")

    @cached_property
    def identity(self) -> str:
        """Everything about the model that can change the tokens."""
        parts: list[object] = [self._vocab, self._eos_ids]
        if (tokenizer := self._tokenizer) is not None:
            parts += [tokenizer.chat_template, tokenizer.special_tokens_map]
            with suppress(RowError):
                parts.append(self._backend.to_str())
        return digest(json.dumps(parts, default=str))

    @cached_property
    def special_ids(self) -> set[int]:
        if (tokenizer := self._tokenizer) is None:
            return set()
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        return added | set(tokenizer.all_special_ids) | set(self.stop_ids)

    def samples(self, example: Example, note: Note, room: int) -> Iterator[Sample]:
        if isinstance(example, Tokenised):
            ids = self._checked(example.input_ids, "`input_ids`")
            yield Sample(ids, ids if example.labels is None else self._labels(example.labels))
        elif isinstance(example, Text):
            yield self._text_sample(example, note, room)
        elif not example.trained:
            raise RowError(_NO_REPLY)
        else:
            for sample in self._chats.samples(example, note, room):
                self._checked(sample.input_ids)
                yield sample

    def prompt(self, example: Example, note: Note, room: int) -> Prompt:
        if isinstance(example, Tokenised):
            prompt, reply = self._tokenised_prompt(example)
        elif isinstance(example, Text):
            text, reply = example.prompt, example.completion
            if text is None:
                text, reply = reply or "", None
            ids = self._with_bos(encode(self._backend, text, room)[0])
            prompt = Prompt(self._checked(ids), text, example.columns)
        else:
            prompt, reply = self._chat_prompt(example, note, room)
        if not len(prompt.input_ids):
            raise RowError("the prompt is empty. Give the model something to complete.")
        if reply is None or prompt.columns.get("answer") is not None:
            return prompt
        return Prompt(prompt.input_ids, prompt.content, prompt.columns | {"answer": reply})

    def _text_sample(self, text: Text, note: Note, room: int) -> Sample:
        if text.completion is None:
            raise RowError(_NO_REPLY)
        prompt = text.prompt or ""
        # A token that straddles the boundary is trained, or the reply would lose its start.
        ids, untrained = encode(self._backend, prompt + text.completion, room, len(prompt))
        if not self._eos_ids:
            raise RowError(
                f"model.name={self._name} has no EOS token to end the completion with. "
                "Set eos_token_id in its config.json."
            )
        if not text.completion.strip():
            note(EMPTY_REPLY)
        tokens = self._with_bos(ids)
        untrained += len(tokens) - len(ids)
        # A chat that is already rendered often has a new line after its end token.
        ends_itself = text.completion.rstrip().endswith(self._stop_texts)
        if not (ends_itself or (len(tokens) > untrained and tokens[-1] in self.stop_ids)):
            tokens = np.append(tokens, self._eos_ids[0])
        tokens = self._checked(tokens)
        labels = tokens.copy()
        labels[:untrained] = IGNORE
        return Sample(tokens, labels)

    def _chat_prompt(self, chat: Chat, note: Note, room: int) -> tuple[Prompt, str | None]:
        asked, held_back = chat.messages[: chat.prompt_length], chat.messages[chat.prompt_length :]
        if not asked:
            raise RowError("the row has a reply but no prompt. Add a user message before it.")
        prompt = Prompt(self._checked(self._chats.prompt(chat, note, room)), asked, chat.columns)
        return prompt, held_back[-1]["content"] if held_back else None

    def _tokenised_prompt(self, row: Tokenised) -> tuple[Prompt, str | None]:
        ids = self._checked(row.input_ids, "`input_ids`")
        labels = self._labels(row.labels or [])
        trained = np.flatnonzero(labels != IGNORE)
        if len(trained):
            if trained[0] == 0:
                raise RowError(
                    f"`labels` leaves no prompt. Set the prompt's labels to {IGNORE}, "
                    "or remove `labels` to use all the tokens."
                )
            ids = ids[: trained[0]]
        if self._tokenizer is None:
            return Prompt(ids, "", row.columns), None
        decode = self._tokenizer.decode
        reply = str(decode(labels[trained].tolist(), skip_special_tokens=True))
        return Prompt(ids, str(decode(ids.tolist())), row.columns), reply if len(trained) else None

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._tokenizer is None:
            raise RowError(f"model.name={self._name} has no tokenizer. Give rows of `input_ids`.")
        if not self._tokenizer.chat_template:
            raise RowError(
                f"model.name={self._name} has no chat template, which a chat needs. "
                "Set data.template=plain, or use an instruct model."
            )
        return ChatTemplate(self._tokenizer, self._eos_ids, self._config.template_args or {})

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self._template, self._backend, self._config.split_turns)

    @cached_property
    def _backend(self) -> Tokenizer:
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise RowError(
                f"the row is text, and model.name={self._name} has no tokenizer.json. "
                "Add one to its folder, or give rows of `input_ids`."
            )
        # A tokenizer.json can carry the settings of whoever saved it.
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def _stop_texts(self) -> tuple[str, ...]:
        added = self._backend.get_added_tokens_decoder()
        return tuple(added[token].content for token in self.stop_ids if token in added)

    @cached_property
    def _opening_ids(self) -> Tokens:
        """What the tokenizer puts before a text of its own accord."""
        encoding = self._backend.encode("a")
        length = encoding.special_tokens_mask.index(0) if encoding.ids else 0
        return np.array(encoding.ids[:length], np.int32)

    def _with_bos(self, ids: Tokens) -> Tokens:
        if starts_with(ids, self._opening_ids):
            return ids
        return np.concatenate([self._opening_ids, ids])

    def _labels(self, labels: list[int]) -> Tokens:
        self._checked([label for label in labels if label != IGNORE], "`labels`")
        return np.array(labels, np.int32)

    def _checked(self, ids: list[int] | Tokens, what: str = "the tokenised text") -> Tokens:
        if isinstance(ids, list):  # A row's own numbers may not fit an array.
            extremes = min(ids, default=0), max(ids, default=0)
        else:
            extremes = ids.min(initial=0), ids.max(initial=0)
        for token in extremes:
            if not 0 <= token < self._vocab:
                raise RowError(
                    f"{what} holds the id {token}, and the vocabulary of model.name={self._name} "
                    f"runs from 0 to {self._vocab - 1}. Use the tokenizer that fits the weights."
                )
        return np.array(ids, np.int32)


def _read_template(name: str) -> str:
    built_in = {path.stem: path for path in sorted(_TEMPLATES.glob("*.jinja"))}
    try:
        return built_in.get(name, Path(name).expanduser()).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(
            f"data.template cannot be read ({error}). Give a Jinja file, or one of: "
            f"{', '.join(built_in)}."
        ) from None

"""Turning one example into a sample or a prompt, with the model's tokenizer and template."""

import json
import re
from bisect import bisect_left, bisect_right
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from nemo_like.config import DataConfig
from nemo_like.data.cache import digest
from nemo_like.data.rows import MAX_CHARACTERS, TOO_LONG, Note, RowError
from nemo_like.data.shapes import Chat, Example, Text, Tokenised
from nemo_like.data.template import ChatTemplate, leaves_out
from nemo_like.errors import UserError
from nemo_like.models.source import ModelSource
from nemo_like.sample import IGNORE, Prompt, Sample, Tokens

_TEMPLATES = Path(__file__).parent / "templates"
_LEFT_OUT = "kept without text that the chat template leaves out"
_REASONING_LEFT_OUT = (
    "kept without the earlier reasoning that the chat template leaves out; "
    "data.split_turns=true trains it"
)
_EMPTY_REPLY = "kept with an empty reply, which teaches the model to stop at once"
_NO_REPLY = (
    "the row has no reply to train on. Give it an assistant message, a `completion` beside its "
    "`prompt`, or an `answer` or `output` beside its `question` or `instruction`. Or name the "
    "columns: data.columns.question=NAME data.columns.answer=NAME. "
    "Rows of prompts alone are for algorithm=grpo."
)


class Encoder:
    def __init__(self, source: ModelSource, config: DataConfig) -> None:
        self._config = config
        self._name = source.name
        self._vocab = source.architecture.vocab
        self._tokenizer = tokenizer = source.tokenizer()
        own_eos = [] if tokenizer is None else [tokenizer.eos_token_id]
        self._eos_ids = [token for token in (*own_eos, *source.eos_ids()) if token is not None]
        self.stop_ids = list(dict.fromkeys(source.eos_ids() + self._eos_ids))
        self.chat_template: str | None = None
        self.end_of_turn: int | None = None
        self._templates: dict[str, ChatTemplate] = {}  # By a row's own template arguments.
        if tokenizer is not None and config.template:
            tokenizer.chat_template = _read_template(config.template)
        try:
            end = self._template({}).markers.end
            assert tokenizer is not None
            self.end_of_turn = tokenizer.get_added_vocab()[end]
            self.stop_ids = list(dict.fromkeys([*self.stop_ids, self.end_of_turn]))
        except RowError as error:
            # Otherwise a template that cannot be used is reported by the first row that needs it.
            if config.template or config.template_args:
                key = f"template={config.template}" if config.template else "template_args"
                raise UserError(f"data.{key} cannot be used: {error}") from None
        if tokenizer is not None:
            with suppress(ValueError):
                self.chat_template = tokenizer.get_chat_template()
        for name in config.template_args or {}:
            if not re.search(rf"\b{re.escape(name)}\b", self.chat_template or ""):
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

    def sample(self, example: Example, note: Note) -> Sample:
        if isinstance(example, Tokenised):
            ids = self._checked(example.input_ids, "`input_ids`")
            return Sample(ids, ids if example.labels is None else self._labels(example.labels))
        if isinstance(example, Text):
            return self._text_sample(example, note)
        return self._chat_sample(example, note)

    def prompt(self, example: Example, note: Note) -> Prompt:
        if isinstance(example, Tokenised):
            prompt, reply = self._tokenised_prompt(example)
        elif isinstance(example, Text):
            text, reply = example.prompt, example.completion
            if text is None:
                text, reply = reply or "", None
            ids = self._encode(text).ids
            prompt = Prompt(self._checked(self._bos(ids) + ids), text, example.columns)
        else:
            prompt, reply = self._chat_prompt(example, note)
        if not len(prompt.input_ids):
            raise RowError("the prompt is empty. Give the model something to complete.")
        if reply is None or prompt.columns.get("answer") is not None:
            return prompt
        return Prompt(prompt.input_ids, prompt.content, prompt.columns | {"answer": reply})

    def _chat_sample(self, chat: Chat, note: Note) -> Sample:
        if not chat.trained:
            raise RowError(_NO_REPLY)
        text, spans = self._template(chat.template_args).targets(chat, note)
        if leaves_out(chat.messages, chat.tools, text):
            self._note_left_out(chat, text, note)
        replies = [chat.messages[index] for index in chat.trained]
        if not all(reply["content"].strip() or reply.get("tool_calls") for reply in replies):
            note(_EMPTY_REPLY)
        if any(item["role"] == "user" and not item["content"].strip() for item in chat.messages):
            note("kept with an empty user message")
        encoding = self._encode(text)
        ids, offsets = self._checked(encoding.ids), encoding.offsets
        labels = np.full_like(ids, IGNORE)
        ends = [end for _, end in offsets]
        for start, end in spans:
            first, last = bisect_right(ends, start), bisect_left(ends, end)
            # A header's token may swallow the white space that opens the reply.
            if offsets[first][0] < start and ids[first] in self._added_ids:
                first += 1
            labels[first : last + 1] = ids[first : last + 1]
        return Sample(ids, labels)

    def _note_left_out(self, chat: Chat, text: str, note: Note) -> None:
        *earlier, last = chat.messages
        answers = [
            {"role": "assistant", "content": message["content"].rpartition("</think>")[2]}
            if message["role"] == "assistant"
            else message
            for message in earlier
        ]
        if leaves_out([*answers, last], chat.tools, text):
            note(_LEFT_OUT)
        elif not self._config.split_turns:  # Split, each turn's reasoning has its own sample.
            note(_REASONING_LEFT_OUT if len(chat.trained) > 1 else _LEFT_OUT)

    def _text_sample(self, text: Text, note: Note) -> Sample:
        if text.completion is None:
            raise RowError(_NO_REPLY)
        prompt = text.prompt or ""
        encoding = self._encode(prompt + text.completion)
        if not self._eos_ids:
            raise RowError(
                f"model.name={self._name} has no EOS token to end the completion with. "
                "Set eos_token_id in its config.json."
            )
        if not text.completion.strip():
            note(_EMPTY_REPLY)
        # A token that straddles the boundary is trained, or the reply would lose its start.
        first = bisect_right([end for _, end in encoding.offsets], len(prompt))
        ids = encoding.ids
        if not (ids[first:] and ids[-1] in self.stop_ids):
            ids.append(self._eos_ids[0])
        bos = self._bos(encoding.ids)
        tokens = self._checked(bos + ids)
        labels = tokens.copy()
        labels[: len(bos) + first] = IGNORE
        return Sample(tokens, labels)

    def _chat_prompt(self, chat: Chat, note: Note) -> tuple[Prompt, str | None]:
        asked, held_back = chat.messages[: chat.prompt_length], chat.messages[chat.prompt_length :]
        if not asked:
            raise RowError("the row has a reply but no prompt. Add a user message before it.")
        text = self._template(chat.template_args).render(asked, chat.tools, generation_prompt=True)
        if leaves_out(asked, chat.tools, text):
            note(_LEFT_OUT)
        prompt = Prompt(self._checked(self._encode(text).ids), asked, chat.columns)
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

    def _template(self, own_arguments: dict[str, Any]) -> ChatTemplate:
        if self._tokenizer is None:
            raise RowError(f"model.name={self._name} has no tokenizer. Give rows of `input_ids`.")
        if not self._tokenizer.chat_template:
            raise RowError(
                f"model.name={self._name} has no chat template, which a chat needs. "
                "Set data.template=plain, or use an instruct model."
            )
        if (key := repr(own_arguments)) not in self._templates:
            arguments = (self._config.template_args or {}) | own_arguments
            self._templates[key] = ChatTemplate(self._tokenizer, self._eos_ids, arguments)
        return self._templates[key]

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
    def _added_ids(self) -> set[int]:
        return set(self._backend.get_added_tokens_decoder())

    @cached_property
    def _opening_ids(self) -> list[int]:
        """What the tokenizer puts before a text of its own accord."""
        encoding = self._backend.encode("a")
        return encoding.ids[: encoding.special_tokens_mask.index(0)] if encoding.ids else []

    def _bos(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self._opening_ids)] == self._opening_ids else self._opening_ids

    def _encode(self, text: str) -> Encoding:
        if len(text) > MAX_CHARACTERS:
            raise RowError(TOO_LONG)
        # A template writes its own BOS. The batch call would start threads, and the caller forks.
        return self._backend.encode(text, add_special_tokens=False)

    def _labels(self, labels: list[int]) -> Tokens:
        self._checked([label for label in labels if label != IGNORE], "`labels`")
        return np.array(labels, np.int32)

    def _checked(self, ids: list[int], what: str = "the tokenised text") -> Tokens:
        for token in (min(ids, default=0), max(ids, default=0)):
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

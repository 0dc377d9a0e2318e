"""Turning one example into samples or a prompt, with the model's tokenizer and template.

Each call is given `max_tokens`. Anything longer is cut to `max_tokens + 1`, so that the caller sees
that it is too long, and a huge row costs little more than one that fits.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from nemo_like.config.data import DataConfig
from nemo_like.data.cache import digest
from nemo_like.data.chat.chat_encoder import EMPTY_REPLY, ChatEncoder
from nemo_like.data.chat.examples import Chat, Example, PlainText, TokenIds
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
    "Rows of prompts alone are for an algorithm that samples, such as algorithm=grpo."
)


class ExampleEncoder:
    def __init__(self, source: ModelSource, config: DataConfig) -> None:
        self._config = config
        self._name = source.name
        self._vocab = source.architecture.vocab
        self._tokenizer = source.tokenizer()
        self._eos_ids = list(source.eos_ids())  # The first of them ends plain text.
        if self._tokenizer is not None and self._tokenizer.eos_token_id is not None:
            self._eos_ids.insert(0, self._tokenizer.eos_token_id)
        self.stop_ids = list(dict.fromkeys(source.eos_ids() + self._eos_ids))
        self.chat_template: str | dict[str, str] | None = None  # To export.
        self.end_of_turn: int | None = None
        self.template_text = ""  # The Jinja source of all the named templates.
        if self._tokenizer is not None and config.template:
            self._tokenizer.chat_template = _read_template(config.template)
        try:
            self._learn_from_template()
        except RowError as error:
            # The model's own template may be unusable, since only a row that is a chat needs it.
            if config.template:
                problem = f"data.template={config.template} cannot be used: {error}"
                raise UserError(problem) from None
            if config.template_args:
                raise UserError(f"data.template_args cannot be used: {error}") from None
        self._check_template_args()

    def _learn_from_template(self) -> None:
        self.chat_template = self.template.for_export(self._config.system_prompt)
        self.template_text = self.template.text
        stop_tokens = self.template.stop_tokens
        assert self._tokenizer is not None
        added = self._tokenizer.get_added_vocab()
        self.end_of_turn = added[stop_tokens.reply]
        stop_ids = [*self.stop_ids, added[stop_tokens.reply], added[stop_tokens.call]]
        self.stop_ids = list(dict.fromkeys(stop_ids))

    def _check_template_args(self) -> None:
        for name in self._config.template_args or {}:
            assert self._tokenizer is not None
            if name in self._tokenizer.special_tokens_map:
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
                parts.append(self.backend.to_str())
        return digest(json.dumps(parts, default=str))

    @cached_property
    def special_ids(self) -> set[int]:
        if (tokenizer := self._tokenizer) is None:
            return set()
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        return added | set(tokenizer.all_special_ids) | set(self.stop_ids)

    def samples(self, example: Example, note: Note, max_tokens: int) -> Iterator[Sample]:
        if isinstance(example, TokenIds):
            ids = self._checked(example.input_ids, "the row")
            labels = ids if example.labels is None else self._labels(example.labels)
            yield Sample(ids, labels)
        elif isinstance(example, PlainText):
            yield self._text_sample(example, note, max_tokens)
        elif not example.trained:
            raise RowError(_NO_REPLY)
        else:
            for sample in self._chats.samples(example, note, max_tokens):
                self._checked(sample.input_ids)
                yield sample

    def prompt(self, example: Example, note: Note, max_tokens: int) -> Prompt:
        """The reply that is held back becomes the column `answer`, unless the row has one."""
        if isinstance(example, TokenIds):
            prompt, reply = self._token_prompt(example)
        elif isinstance(example, PlainText):
            prompt, reply = self._text_prompt(example, max_tokens)
        else:
            prompt, reply = self._chat_prompt(example, note, max_tokens)
        if not len(prompt.input_ids):
            raise RowError("the prompt is empty. Give the model something to complete.")
        if reply is None or prompt.columns.get("answer") is not None:
            return prompt
        return Prompt(prompt.input_ids, prompt.content, prompt.columns | {"answer": reply})

    def _text_sample(self, text: PlainText, note: Note, max_tokens: int) -> Sample:
        if text.completion is None:
            raise RowError(_NO_REPLY)
        prompt = text.prompt or ""
        # A token that straddles the boundary is trained, or the reply would lose its start.
        ids, untrained = encode(self.backend, prompt + text.completion, max_tokens, len(prompt))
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

    def _text_prompt(self, example: PlainText, max_tokens: int) -> tuple[Prompt, str | None]:
        if example.prompt is None:  # A document is all prompt.
            text = example.completion or ""
            reply = None
        else:
            text = example.prompt
            reply = example.completion
        ids, _ = encode(self.backend, text, max_tokens)
        return Prompt(self._checked(self._with_bos(ids)), text, example.columns), reply

    def _chat_prompt(self, chat: Chat, note: Note, max_tokens: int) -> tuple[Prompt, str | None]:
        asked = chat.messages[: chat.prompt_length]
        if not asked:
            raise RowError("the row has a reply but no prompt. Add a user message before it.")
        ids = self._checked(self._chats.prompt(chat, note, max_tokens))
        reply = None
        if len(asked) < len(chat.messages):
            reply = chat.messages[-1]["content"]
        return Prompt(ids, asked, chat.columns), reply

    def _token_prompt(self, row: TokenIds) -> tuple[Prompt, str | None]:
        ids = self._checked(row.input_ids, "the row")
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
        reply = None
        if len(trained):
            reply = str(decode(labels[trained].tolist(), skip_special_tokens=True))
        return Prompt(ids, str(decode(ids.tolist())), row.columns), reply

    @cached_property
    def template(self) -> ChatTemplate:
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
        return ChatEncoder(self.template, self.backend, self._config.split_turns)

    @cached_property
    def backend(self) -> Tokenizer:
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise RowError(
                f"the row is text, and model.name={self._name} has no tokenizer.json. "
                "Add one to its folder, or give rows of `input_ids`."
            )
        # A tokenizer.json keeps any truncation and padding that were on when it was saved.
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def _stop_texts(self) -> tuple[str, ...]:
        added = self.backend.get_added_tokens_decoder()
        return tuple(added[token].content for token in self.stop_ids if token in added)

    @cached_property
    def _opening_ids(self) -> Tokens:
        """The ids that the tokenizer puts before every text, such as BOS."""
        encoding = self.backend.encode("a")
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
        """The ids as an array, if they are all in the model's vocabulary."""
        if isinstance(ids, list):  # A row's own numbers may be too large for an array.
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

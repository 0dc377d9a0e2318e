"""From text to token ids, where one call of the tokenizer would cost too much or be wrong.

`encode` bounds the memory for a text of any length. `ChatTokenizer` keeps a message that quotes a
turn's delimiter from opening a turn. `ChatTokenCache` tokenises a long chat in linear time.
"""

import json
import re
import secrets
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from nemo_like.data.chat.template import any_of
from nemo_like.data.readers.rows import MAX_CHARACTERS, TOO_LONG, RowError
from nemo_like.sample import Tokens

# The tokenizer needs 300 bytes for each character of a text, so it gets one window at a time.
_WINDOW = 65_536
_MARGIN = 1024  # The tokens this close to a window's edge may depend on text beyond it.
# Put before a text to absorb the space that some tokenizers add first. It merges with nothing.
_NEUTRAL = "\x00"
# Put inside a delimiter that a message quotes. It is digits, which no filter in a template changes.
_QUOTED_MARK = f"{secrets.randbits(96):029}"
NO_TOKENS: Tokens = np.empty(0, np.int32)


def encode(tokenizer: Tokenizer, text: str, max_tokens: int, prefix: int = 0) -> tuple[Tokens, int]:
    """The ids, and how many of them lie within the first `prefix` characters.

    A longer text is cut to `max_tokens + 1`, and the rest is never tokenised.
    """
    if len(text) > MAX_CHARACTERS:
        raise RowError(TOO_LONG)
    if len(text) <= _WINDOW and not prefix:
        # A template writes its own BOS. The batch call would start threads, and the caller forks.
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        return np.array(ids[: max_tokens + 1], np.int32), 0
    parts = [NO_TOKENS]
    length = 0
    in_prefix = 0
    for ids, ends in _windows(tokenizer, text):
        parts.append(np.array(ids, np.int32))
        length += len(ids)
        if prefix:
            in_prefix += bisect_right(ends, prefix)
        if length > max_tokens:
            break
    return np.concatenate(parts)[: max_tokens + 1], in_prefix


def _windows(tokenizer: Tokenizer, text: str) -> Iterator[tuple[list[int], list[int]]]:
    """The ids of one stretch of the text after another, and where each of their tokens ends."""
    start = 0
    while start < len(text):
        # The text before the window decides how its first word is split. If a token then straddles
        # the window's start, a neutral lead is tried, and then none.
        for lead in (text[max(0, start - _MARGIN) : start], _NEUTRAL, ""):
            window = lead + text[start : start + _WINDOW]
            encoding = tokenizer.encode(window, add_special_tokens=False)
            offsets = encoding.offsets
            ends = [end + start - len(lead) for _, end in offsets]
            first = bisect_right(ends, start) if lead else 0
            if first == len(ends) or offsets[first][0] >= len(lead):
                break
        last = len(ends)
        start += _WINDOW
        if start < len(text):  # Step back to a safe place, from which the next window starts.
            for index in range(bisect_right(ends, start - _MARGIN) - 1, first, -1):
                # One character can be several tokens, and offsets may leave out white space.
                between_characters = offsets[index][0] >= offsets[index - 1][1]
                if between_characters and not text[ends[index - 1] - 1].isspace():
                    last = index
                    start = ends[index - 1]
                    break
        yield encoding.ids[first:last], ends[first:last]


class ChatTokenizer:
    """Tokenises renderings, in which only the template itself can open or end a turn.

    `protect` marks the delimiters that messages quote, before they are rendered. `encode` gives the
    template's unmarked ones random aliases, and uses a tokenizer that knows only those aliases.
    """

    def __init__(self, tokenizer: Tokenizer, delimiters: list[str]) -> None:
        self._tokenizer = tokenizer
        self._delimiters = any_of(delimiters)
        self._aliases = {token: f"<{secrets.token_hex(12)}>" for token in delimiters}

    @cached_property
    def cuts(self) -> list[str]:
        """Cutting a text before one of these, and tokenising the parts, gives the same tokens."""
        added = [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]
        return [token for token in self._aliases if self._is_cut(token, added)]

    @cached_property
    def cut_pattern(self) -> re.Pattern[str]:
        return any_of(self.cuts)

    def protect(self, value: Any) -> Any:
        """Mark the delimiters that a message or a tool spells, so that they stay text."""
        if isinstance(value, str):
            return self._delimiters.sub(_marked, value)
        if isinstance(value, list):
            return [self.protect(item) for item in value]
        if isinstance(value, dict):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        return value

    def encode(self, text: str, max_tokens: int) -> Tokens:
        if _QUOTED_MARK not in text:
            return encode(self._tokenizer, text, max_tokens)[0]
        text = self._delimiters.sub(lambda match: self._aliases[match[0]], text)
        renamed, real_ids = self._renamed
        ids: list[int] = []
        for token in encode(renamed, text.replace(_QUOTED_MARK, ""), max_tokens)[0].tolist():
            ids += real_ids.get(token, [token])
        return np.array(ids[: max_tokens + 1], np.int32)

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[int, list[int]]]:
        """A tokenizer that knows the delimiters only by their aliases, and our ids for its ids."""
        description = json.loads(self._tokenizer.to_str())
        for token in description["added_tokens"]:
            token["content"] = self._aliases.get(token["content"], token["content"])
        renamed = Tokenizer.from_str(json.dumps(description))
        model = self._tokenizer.model
        real_ids: dict[int, list[int]] = {}
        for token in self._aliases:
            # Plain text can merge into a delimiter's id, which is then spelled letter by letter.
            if (index := model.token_to_id(token)) is not None:
                real_ids[index] = []
                for letter in token:
                    real_ids[index] += [part.id for part in model.tokenize(letter)]
        for index, added in self._tokenizer.get_added_tokens_decoder().items():
            renamed_id = renamed.token_to_id(self._aliases.get(added.content, added.content))
            if renamed_id is not None:
                real_ids[renamed_id] = [index]
        return renamed, real_ids

    def _is_cut(self, token: str, added: list[str]) -> bool:
        def ids(text: str) -> list[int]:
            return self._tokenizer.encode(text, add_special_tokens=False).ids

        if any(token in other and token != other for other in added):
            return False
        after = f"{token}a"
        return all(ids(text + after) == ids(text) + ids(after) for text in ("a", "a ", "a\n"))


def _marked(delimiter: re.Match[str]) -> str:
    text = delimiter.group()
    return text[0] + _QUOTED_MARK + text[1:]


class ChatTokenCache:
    """The tokens of one chat's contexts and replies. What they share is tokenised only once."""

    def __init__(self, tokenizer: ChatTokenizer, max_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._pieces: dict[str, Tokens] = {}
        self._head = ""  # The previous context, up to its last cut.
        self._head_ids = NO_TOKENS

    def of_context(self, text: str) -> Tokens:
        cut = self._last_cut(text)
        known = len(self._head)
        if not (text.startswith(self._head) and self._tokenizer.cut_pattern.match(text, known)):
            known = 0
            self._head_ids = NO_TOKENS
        self._head_ids = self._extend(self._head_ids, text[known:cut])
        self._head = text[:cut]
        return self._extend(self._head_ids, text[cut:])

    def following(self, before: str, text: str) -> Tokens:
        """The tokens of `text` as a model writes it, which cannot change the tokens before it."""
        for lead in (before[self._last_cut(before) :], _NEUTRAL):
            given = self._extend(NO_TOKENS, lead)
            joint = self._extend(NO_TOKENS, lead + text)
            if starts_with(joint, given):
                return joint[len(given) :]
        return self._extend(NO_TOKENS, text)

    def _last_cut(self, text: str) -> int:
        return max([0, *map(text.rfind, self._tokenizer.cuts)])

    def _extend(self, ids: Tokens, text: str) -> Tokens:
        starts = [match.start() for match in self._tokenizer.cut_pattern.finditer(text)]
        parts = [ids]
        length = len(ids)
        for start, end in zip([0, *starts], [*starts, len(text)], strict=True):
            if length > self._max_tokens:
                break
            if piece := text[start:end]:
                if piece not in self._pieces:
                    self._pieces[piece] = self._tokenizer.encode(piece, self._max_tokens)
                parts.append(self._pieces[piece])
                length += len(parts[-1])
        return np.concatenate(parts)[: self._max_tokens + 1]


def starts_with(ids: Tokens, prefix: Tokens) -> bool:
    return ids[: len(prefix)].tobytes() == prefix.tobytes()

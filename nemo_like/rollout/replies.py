"""The text of a completion: as TRL gives it, and as the whole reply that it is part of.

Users' rewards expect TRL's text. The built-in ones must also see what the template or a prefill
wrote before the model began, or they could not tell reasoning from the answer.
"""

from collections.abc import Collection, Sequence

from transformers import PreTrainedTokenizerBase

from nemo_like.rewards.reasoning import marks_reasoning, opened_reasoning
from nemo_like.sample import Prompt, Trajectory

_CONTEXT_TOKENS = 8  # A tokenizer may drop the first space of a text, so decode from earlier on.


def prefill(prompt: Prompt) -> str:
    """The assistant's message that the model is to continue, if the prompt ends in one."""
    if isinstance(prompt.content, str) or prompt.content[-1]["role"] != "assistant":
        return ""
    message = prompt.content[-1]
    return str(message.get("content") or message.get("reasoning_content") or "").strip()


class CompletionDecoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase | None, stop_ids: Collection[int]
    ) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        self._hidden_ids = set()
        if tokenizer is not None:
            for number, token in tokenizer.added_tokens_decoder.items():
                if token.special and not marks_reasoning(token.content):
                    self._hidden_ids.add(number)

    def texts(self, prompt: Prompt, completions: Sequence[Trajectory]) -> list[str]:
        """Without special tokens, as in TRL, but with the tags around the reasoning.

        A reward that checks the format needs them, also where the template wrote the first.
        """
        opening = ""
        if not isinstance(prompt.content, str) and not prefill(prompt):
            opening = self._opening(prompt)
        texts = []
        for completion in completions:
            shown = [token for token in self._written(completion) if token not in self._hidden_ids]
            texts.append(opening + self._decode(shown))
        return texts

    def replies(self, prompt: Prompt, completions: Sequence[Trajectory]) -> list[str]:
        """With special tokens, and with the start that the template or a prefill wrote."""
        opening = self._opening(prompt)
        context = prompt.input_ids[-_CONTEXT_TOKENS:].tolist()
        skipped = len(self._decode(context))
        replies = []
        for completion in completions:
            replies.append(opening + self._decode(context + self._written(completion))[skipped:])
        return replies

    def _opening(self, prompt: Prompt) -> str:
        text, given = self._decode(prompt.input_ids.tolist()), prefill(prompt)
        start = text.rfind(given)
        if start < 0:  # The template has changed it.
            return given
        return opened_reasoning(text[:start]) + text[start:]

    def _written(self, completion: Trajectory) -> list[int]:
        tokens = completion.completion_ids
        return tokens[:-1] if tokens[-1] in self._stop_ids else tokens

    def _decode(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            return ""
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

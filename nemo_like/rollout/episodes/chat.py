"""All that episodes need of the chat template: their prompts, their calls and their replies."""

import json
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing.response_templates import load_response_template

from nemo_like.config.data import DataConfig
from nemo_like.data.chat.example_encoder import ExampleEncoder
from nemo_like.data.chat.examples import Chat
from nemo_like.data.chat.missing_text import context_leaves_out
from nemo_like.data.chat.template import PROBE_QUESTION
from nemo_like.data.chat.tool_replies import ToolReplyEncoder
from nemo_like.data.chat.tools import Tool
from nemo_like.data.readers.rows import RowError, parse_cell
from nemo_like.errors import UserError
from nemo_like.models.source import ModelSource
from nemo_like.rollout.episodes.calls import CallParser
from nemo_like.sample import Prompt

logger = logging.getLogger(__name__)

_CURE = "Set data.template to one that has tools, such as chatml_tools."
_ASSUMING_JSON = (
    "Warning: the chat template writes no tool calls, so they are taken to be JSON. If the model "
    "has another form, set algorithm.response_template."
)


class EpisodeChat:
    def __init__(
        self,
        source: ModelSource,
        config: DataConfig,
        tools: list[Tool],
        response_template: str | None = None,
    ) -> None:
        """`response_template` is the path of a JSON file."""
        self._tools = tools
        self._encoder = ExampleEncoder(source, config)
        template, tokenizer = self._encoder.template, source.tokenizer()
        assert tokenizer is not None
        self.tool_names = [tool["function"]["name"] for tool in tools]
        self.stop_ids = self._encoder.stop_ids
        try:
            self.replies = ToolReplyEncoder(template, self._encoder.backend, tools)
            listing = template.render([PROBE_QUESTION], tools or None)
        except RowError as error:
            cause = str(error).partition(" Change them")[0]
            raise UserError(f"model.name={source.name} cannot use tools: {cause} {_CURE}") from None
        if context_leaves_out(listing, [], tools):
            text = "Warning: the chat template does not list the tools, so only the rows can. %s"
            logger.info(text, _CURE)
        self.parser = self._choose_parser(tokenizer, source, response_template)

    def with_observation(self, prompt: Prompt, text: str, max_tokens: int) -> Prompt:
        """The text is added to the last user message. More tokens are cut to `max_tokens + 1`."""
        assert isinstance(prompt.content, list)
        messages = list(prompt.content)
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        last = max(users, default=len(messages) - 1)
        messages[last] = messages[last] | {"content": messages[last]["content"] + text}
        chat = Chat(messages, [], len(messages), self._tools or None, template_args(prompt), {})
        ids = self._encoder.prompt(chat, lambda note: None, max_tokens).input_ids
        return Prompt(ids, messages, prompt.columns)

    def _choose_parser(
        self, tokenizer: PreTrainedTokenizerBase, source: ModelSource, path: str | None
    ) -> CallParser:
        """One that reads a call as the chat template writes it. Any other would miss them all."""
        tags_calls = "<tool_call>" in self._encoder.template.text
        parser_for = partial(CallParser, tokenizer, self.stop_ids, self._tools, tags_calls)
        own = tokenizer.response_template
        candidates = [_read_response_template(path)] if path else _known_templates(own, source)
        example = self._encoder.template.example_call()
        for parser in map(parser_for, candidates):
            if example is None:
                if not (path or own):
                    logger.info(_ASSUMING_JSON)
                return parser
            context, turn = (
                tokenizer.encode(text, add_special_tokens=False) for text in example[:2]
            )
            _, calls = parser.parse(context, turn)
            if [{"name": call.name, "arguments": call.arguments} for call in calls] == [example[2]]:
                return parser
        assert example is not None
        raise UserError(
            f"The chat template writes a tool call as {example[1]!r}, and no response template "
            "reads that. Give one in algorithm.response_template, as "
            "docs/agents.md#how-calls-are-read shows."
        )


def _known_templates(
    own: dict[str, Any] | None, source: ModelSource
) -> Iterator[dict[str, Any] | None]:
    """The tokenizer's own, None for JSON, and what `transformers serve` has for this model."""
    if own:
        yield own
    yield None
    from transformers.cli.serving.utils import get_response_template  # It is slow to import.

    yield get_response_template(None, source.hf_config)


def _read_response_template(path: str) -> dict[str, Any]:
    try:
        template = json.loads(Path(path).expanduser().read_bytes())
        load_response_template(template)
    except (OSError, TypeError, ValueError) as error:
        raise UserError(
            f"algorithm.response_template={path} cannot be used ({error}). Give a JSON file in the "
            "form of a tokenizer's `response_template`."
        ) from None
    return template


def template_args(prompt: Prompt) -> dict[str, Any]:
    """The row's own arguments for the chat template."""
    return parse_cell(prompt.columns.get("chat_template_kwargs")) or {}

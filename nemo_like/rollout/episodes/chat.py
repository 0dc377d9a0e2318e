"""All that episodes need of the chat template: their prompts, their calls and their replies."""

import logging
from typing import Any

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
from nemo_like.rollout.episodes.calls import choose_parser
from nemo_like.sample import Prompt

logger = logging.getLogger(__name__)

_CURE = "Set data.template to one that has tools, such as chatml_tools."


class EpisodeChat:
    def __init__(self, source: ModelSource, config: DataConfig, tools: list[Tool]) -> None:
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
        self.parser = choose_parser(
            tokenizer, self.stop_ids, tools, template, source.hf_config, not config.template
        )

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


def template_args(prompt: Prompt) -> dict[str, Any]:
    """The row's own arguments for the chat template."""
    return parse_cell(prompt.columns.get("chat_template_kwargs")) or {}

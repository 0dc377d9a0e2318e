"""The three forms to which every row is reduced: a chat, plain text or token ids.

Data sets come in many shapes. The code that tokenises sees only these three.
"""

from dataclasses import dataclass
from typing import Any

from nemo_like.data.chat.messages import Message
from nemo_like.data.readers.rows import Row


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    trained: list[int]  # The indices of the assistant messages to train on.
    prompt_length: int  # How many messages make the prompt. The others are held back from it.
    tools: list[dict[str, Any]] | None
    template_args: dict[str, Any]
    columns: Row  # For rewards.


@dataclass(frozen=True)
class PlainText:
    prompt: str | None  # None for a document, which is trained whole.
    completion: str | None
    columns: Row
    is_implicit: bool = False  # The prompt is only what a pair's two texts begin with.


@dataclass(frozen=True)
class TokenIds:
    input_ids: list[int]
    labels: list[int] | None
    columns: Row


Example = Chat | PlainText | TokenIds


def content_text(example: Example) -> str:
    """All that the model would see of the example, and none of the columns for rewards.

    The hash of this text decides which rows data.validation_fraction holds out, and identifies rows
    in the caches of stored runs. So it must never change, whatever the classes are called.
    """
    if isinstance(example, PlainText):
        return f"Text(prompt={example.prompt!r}, completion={example.completion!r})"
    if isinstance(example, TokenIds):
        return f"Tokenised(input_ids={example.input_ids!r}, labels={example.labels!r})"
    return (
        f"Chat(messages={example.messages!r}, trained={example.trained!r}, "
        f"prompt_length={example.prompt_length!r}, tools={example.tools!r}, "
        f"template_args={example.template_args!r})"
    )

"""The tags that enclose a reply's reasoning, such as <think> and </think>.

Templates open, close, move and strip these tags in many ways. `turns.py` uses the operations here
to recover what the model itself would write.
"""

import re
from dataclasses import dataclass

from nemo_like.data.chat.messages import Message

# Put inside a tag that an answer only mentions, and removed again after rendering.
MENTION_MARK = "TagMentionedInAnAnswer"


@dataclass(frozen=True)
class Reasoning:
    text: str  # Empty for a reply that has none.
    block: str  # What the model writes after the opening tag, up to its answer.
    answer: Message  # The message without its reasoning.


@dataclass(frozen=True)
class ReasoningTags:
    opening: str
    closing: str
    gap: str  # Between the closing tag and the answer.

    def is_open(self, context: str) -> bool:
        return context.rstrip().endswith(self.opening)

    def is_closed(self, context: str) -> bool:
        """A template turns reasoning off by ending its generation prompt with the closing tag."""
        return context.rstrip().endswith(self.closing)

    def before_tags(self, context: str) -> str:
        """The context without the tags at the end of its generation prompt."""
        for tag in (self.closing, self.opening):
            if context.rstrip().endswith(tag):
                context = context.rstrip().removesuffix(tag)
        return context

    def after_empty_block(self, reply: str) -> str:
        """The reply without the empty reasoning that it starts with, if it does."""
        pattern = rf"\s*({re.escape(self.opening)})?\s*{re.escape(self.closing)}\n*"
        if empty_block := re.match(pattern, reply):
            return reply[empty_block.end() :]
        return reply

    def hide_mentions(self, message: Message) -> Message:
        """Disguise the tags that the answer only mentions, at which a template would cut it."""
        content = message["content"]
        before, closing, _ = content.partition(self.closing)
        if not closing:
            return message
        is_opened = content.lstrip().startswith(self.opening)
        # Without its opening tag, it is reasoning that a generation prompt has opened.
        is_unopened = self.opening not in before and "reasoning_content" not in message
        reasoning = before + closing if is_opened or is_unopened else ""
        answer = content.removeprefix(reasoning)
        for tag in (self.opening, self.closing):
            answer = answer.replace(tag, tag[0] + MENTION_MARK + tag[1:])
        return message | {"content": reasoning + answer}

    def split(self, message: Message) -> Reasoning:
        """Take the reasoning from the message's own key, or else from the tags in its content."""
        answer = dict(message)
        answer.pop("reasoning_content", None)
        if text := str(message.get("reasoning_content", "")).strip():
            return Reasoning(text, f"\n{text}\n{self.closing}{self.gap}", answer)
        inside, closing, rest = message["content"].rpartition(self.closing)
        if not closing:
            return Reasoning("", self.closing + self.gap, answer)
        inside = inside.lstrip().removeprefix(self.opening)
        answer["content"] = rest.lstrip()
        gap = rest.removesuffix(answer["content"])
        return Reasoning(inside.strip(), inside + closing + gap, answer)

    def continued(self, context: str, block: str) -> str:
        """What to add to `context` so that it goes on with an opening tag and then `block`."""
        if not self.is_open(context):
            return self.opening + block
        return block.lstrip("\n") if context.endswith("\n") else block


KNOWN_TAGS = (
    ReasoningTags("<|channel>thought", "<channel|>", ""),  # Gemma 4.
    ReasoningTags("<think>", "</think>", "\n\n"),
)

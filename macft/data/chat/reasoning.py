"""Finds the block that holds an answer's reasoning, and fits that block to what the prompt has begun."""

import re
from dataclasses import dataclass, replace

from macft.data.chat.probes import SENTINEL

# A tag's groups are its opening bracket, its name and its closing bracket. The slash is filled in.
_TAG = r"([<\[]){}((?:\w+:)?(?:think\w*|thought|reasoning))([>\]])"
_OPENING_TAG = _TAG.format("")
_CLOSING_TAG = _TAG.format("/")
ANY_TAG = re.compile(_TAG.format("/?"), re.IGNORECASE)
"""Matches a tag that opens or closes a block of reasoning, in any model's spelling."""
# Only this much of a prompt's end is looked at, since stripping all of a long prompt would copy it.
_PROMPT_TAIL = 100


@dataclass(frozen=True)
class ReasoningTags:
    """The tags around a block of reasoning, and the white space that a template puts beside them."""

    opening: str = "<think>"
    closing: str = "</think>"
    after_opening: str = "\n"
    before_closing: str = "\n"
    after_closing: str = "\n\n"

    def leaves_open(self, prompt: str) -> bool:
        """Tells whether a prompt ends by opening a block, so that the model starts inside it."""
        return prompt[-_PROMPT_TAIL:].rstrip().endswith(self.opening)

    def leaves_closed(self, prompt: str) -> bool:
        """Tells whether a prompt ends by closing a block, so that the model answers without reasoning."""
        return prompt[-_PROMPT_TAIL:].rstrip().endswith(self.closing)

    def split(self, content: str, is_open: bool) -> tuple[str, str] | None:
        """Returns a text's reasoning and its answer, or None if it has no block. `is_open` says that one is begun."""
        reasoning, closing, answer = content.partition(self.closing)
        if not closing:
            return None
        if reasoning.lstrip().startswith(self.opening):
            reasoning = reasoning.lstrip().removeprefix(self.opening)
        else:
            # Without an opening tag, a closing one in mid-sentence is only text.
            is_at_line_end = reasoning.endswith("\n") or answer.startswith("\n")
            if self.opening in reasoning or not (is_open or is_at_line_end):
                return None
        return reasoning.strip("\n"), answer.lstrip("\n")

    def continuation(self, prompt: str, turn: str, reasoning: str) -> str:
        """Returns what the model should write after `prompt`, which may have opened or closed the block.

        `turn` is the whole turn as the template writes it, which may have dropped the `reasoning`.
        """
        has_block = turn.lstrip().startswith((self.opening, self.closing)) and self.closing in turn
        if has_block:
            block, _, after_block = turn.partition(self.closing)
        else:
            block = ""
            after_block = self.after_closing + turn
        trailing_space = prompt[len(prompt.rstrip()) :]
        if self.leaves_closed(prompt):
            return after_block.removeprefix(trailing_space) if has_block else turn

        is_dropped = not appears_in(reasoning, block)
        if has_block and not is_dropped:
            inside = block.lstrip().removeprefix(self.opening)
        else:
            inside = self.after_opening + reasoning + self.before_closing
        if self.leaves_open(prompt):
            inside = inside.removeprefix(trailing_space) if trailing_space else inside.lstrip("\n")
            return inside + self.closing + after_block
        if is_dropped:
            return self.opening + inside + self.closing + after_block
        return turn


THINK_TAGS = ReasoningTags()
_THOUGHT_CHANNEL_TAGS = ReasoningTags("<|channel>thought", "<channel|>", after_closing="")


def find_tags(template: str, prompt: str, samples: list[str]) -> ReasoningTags | None:
    """Finds the tags that a template writes, strips or prompts with.

    `samples` are rendered answers whose reasoning is `SENTINEL`. They show the white space beside the tags.
    """
    tag = re.search(_CLOSING_TAG, template, re.IGNORECASE) or re.search(_OPENING_TAG + r"\s*$", prompt, re.IGNORECASE)
    if tag:
        tags = ReasoningTags(tag.expand(r"\1\2\3"), tag.expand(r"\1/\2\3"))
    elif _THOUGHT_CHANNEL_TAGS.closing in template:
        tags = _THOUGHT_CHANNEL_TAGS
    else:
        return None

    pattern = re.compile(rf"{re.escape(tags.opening)}(\s*){SENTINEL}(\s*){re.escape(tags.closing)}(\s*)")
    for sample in samples:
        block = pattern.search(sample)
        if block:
            return replace(tags, after_opening=block[1], before_closing=block[2], after_closing=block[3])
    return tags


def after_reasoning(text: str) -> str:
    """Returns a text without the block of reasoning that it opens with. A block that is never closed leaves nothing."""
    opening = re.match(r"\s*" + _OPENING_TAG, text, re.IGNORECASE)
    if not opening:
        return text
    return text.partition(opening.expand(r"\1/\2\3"))[2]


def reasoning_fields(reasoning: str) -> dict[str, str]:
    """Returns a message's reasoning under each key that templates read it by."""
    return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)


def appears_in(text: str, rendered: str) -> bool:
    """Tells whether a template has kept a text. It may have trimmed it, or changed its line ends."""
    return text.strip() in rendered or re.sub(r"\s", "", text) in re.sub(r"\s", "", rendered)

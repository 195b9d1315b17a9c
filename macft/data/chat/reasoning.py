"""The block that holds an answer's reasoning: finding it in text, and fitting it to what the prompt has begun."""

import re
from dataclasses import dataclass, replace

from macft.data.chat.rendering import MARK

_TAG = r"([<\[]){}((?:\w+:)?(?:think\w*|thought|reasoning))([>\]])"
ANY_TAG = re.compile(_TAG.format("/?"), re.IGNORECASE)
"""One that opens or closes a block of reasoning, in any model's spelling."""


@dataclass(frozen=True)
class Tags:
    opening: str = "<think>"
    closing: str = "</think>"
    spacing: tuple[str, str, str] = ("\n", "\n", "\n\n")
    """After the opening tag, before the closing one, and after that."""

    def leaves_open(self, prompt: str) -> bool:
        return prompt[-100:].rstrip().endswith(self.opening)

    def leaves_closed(self, prompt: str) -> bool:
        return prompt[-100:].rstrip().endswith(self.closing)

    def split(self, content: str, is_open: bool) -> tuple[str, str] | None:
        """The reasoning and the answer. Without an opening tag, a closing one in mid-sentence is only text."""
        before, found, after = content.partition(self.closing)
        if before.lstrip().startswith(self.opening):
            before = before.lstrip().removeprefix(self.opening)
        elif self.opening in before or not (is_open or before.endswith("\n") or after.startswith("\n")):
            return None
        return (before.strip("\n"), after.lstrip("\n")) if found else None

    def continuing(self, prompt: str, turn: str, reasoning: str) -> str:
        """What follows the prompt, from the whole turn as the template writes it, with or without its reasoning."""
        after_opening, before_closing, after_closing = self.spacing
        inside, rest = "", after_closing + turn
        has_block = turn.lstrip().startswith((self.opening, self.closing)) and self.closing in turn
        if has_block:
            inside, _, rest = turn.partition(self.closing)
            inside = inside.lstrip().removeprefix(self.opening)
        given = prompt[len(prompt.rstrip()) :]
        if self.leaves_closed(prompt):
            return rest.removeprefix(given) if has_block else turn
        is_dropped = not is_within(reasoning, turn.partition(self.closing)[0] if has_block else "")
        if is_dropped or not has_block:
            inside = after_opening + reasoning + before_closing
        if self.leaves_open(prompt):
            return (inside.removeprefix(given) if given else inside.lstrip("\n")) + self.closing + rest
        return self.opening + inside + self.closing + rest if is_dropped else turn


_CHANNEL = Tags("<|channel>thought", "<channel|>", ("\n", "\n", ""))


def find_tags(template: str, prompt: str, samples: list[str]) -> Tags | None:
    """Those that it writes, strips or prompts with. In `samples`, MARK is reasoning, which shows their spacing."""
    found = re.search(_TAG.format("/"), template, re.I) or re.search(_TAG.format("") + r"\s*$", prompt, re.I)
    if not found and _CHANNEL.closing not in template:
        return None
    tags = Tags(found.expand(r"\1\2\3"), found.expand(r"\1/\2\3")) if found else _CHANNEL
    block = re.compile(rf"{re.escape(tags.opening)}(\s*){MARK}(\s*){re.escape(tags.closing)}(\s*)")
    shown = next(filter(None, map(block.search, samples)), None)
    return replace(tags, spacing=(shown[1], shown[2], shown[3])) if shown else tags


def after_reasoning(text: str) -> str:
    """Without the block of reasoning that it opens with, if any. One that is never closed leaves nothing."""
    opening = re.match(r"\s*" + _TAG.format(""), text, re.IGNORECASE)
    return text.partition(opening.expand(r"\1/\2\3"))[2] if opening else text


def is_within(text: str, shown: str) -> bool:
    """Templates may trim a text, or change its line ends."""
    return text.strip() in shown or re.sub(r"\s", "", text) in re.sub(r"\s", "", shown)

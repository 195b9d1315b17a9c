"""Prompts that have been put through a chat template already."""

import re

from macft.data.chat.chat_template import ChatTemplate
from macft.data.chat.conversations import Conversation
from macft.data.chat.turns import Turn, closed
from macft.data.reading.rows import BadRow

_WORD = re.compile(r"<[^<>\s]+>|\[[^\s\]]+\]|[^\s<\[]+")
_ANY_TEMPLATE = re.compile(
    r"\s*(<[^<>\s]{1,30}>\s*)?(\[INST\].*\[/INST\]\s*$|<[|｜](system|user)[|｜]>|<[^<>\s]{0,20}[|_][^<>\s]{0,20}>(?-i:system|user)[\n<])",
    re.IGNORECASE | re.DOTALL,
)


def templated_turn(template: ChatTemplate, chat: Conversation) -> Turn | None:
    """The text as given, with one end of turn, if it is in this template's form. Another's is refused."""
    prompt, answer = chat.messages[-2]["content"], chat.messages[-1]["content"]
    if chat.messages[-2]["role"] != "user":
        return None
    if template.shipped_as == "raw":
        return _raw_turn(template, prompt, answer) if len(chat.messages) == len(chat.messages[-1]) == 2 else None
    call, openings = template.call_to_answer, tuple(_WORD.findall(template.prompt[:200])[:2])
    is_own = call and prompt.lstrip().startswith(tuple(word for word in openings if not word[0].isalnum()))
    if is_own and answer.lstrip().startswith(call):
        said = answer.index(call) + len(call)
        said += len(answer[said:]) - len(answer[said:].lstrip("\n"))
        prompt, answer = prompt + answer[:said], answer[said:]
    is_own = is_own and call in prompt
    if not is_own and not _ANY_TEMPLATE.match(prompt):
        return None
    if not is_own or len(chat.messages) > 2 or len(chat.messages[-1]) > 2 or chat.tools:
        raise BadRow(
            f"the prompt is in a chat template already, so the template ({template.name}) would be a second one. "
            "Give the bare prompt, or set data.chat_template=raw to train the texts as they are"
        )
    template.notice_once("templated", "Some prompts are in the chat template already. They are trained as given.")
    if template.tags and template.tags.closing not in answer:
        answer = closed(template, prompt, answer)
    while (end := next((end for end in template.end_texts if answer.rstrip().endswith(end)), None)) is not None:
        answer = answer.rstrip().removesuffix(end)
    tokenizer = template.tokenizer
    opening = tokenizer.decode(tokenizer.frame[0])
    return Turn(
        opening + prompt.removeprefix(opening), answer + (template.end_of_turn or tokenizer.decode([tokenizer.eos]))
    )


def _raw_turn(template: ChatTemplate, prompt: str, answer: str) -> Turn | None:
    """Where the texts hold their own opening token, or end at another of the model's stop tokens."""
    opening, eos = template.tokenizer.library.bos_token or "", template.tokenizer.eos_text
    end = next((end for end in template.end_texts if answer.rstrip().endswith(end)), eos)
    if end == eos and not (opening and prompt.startswith(opening)):
        return None
    answer = answer.rstrip() if answer.rstrip().endswith(end) else answer + end
    return Turn(opening + prompt.removeprefix(opening), answer)

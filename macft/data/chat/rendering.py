"""The one way from messages to text: transformers' `apply_chat_template`, within limits."""

import datetime
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jinja2

from macft.data.chat.messages import Message
from macft.data.chat.template_limits import Allowance, Runaway, check_operations
from macft.data.reading.rows import MAX_ROW_CHARACTERS, SkipRow
from macft.errors import MacftError, first_line
from macft.models.tokenization.tokenizer import Tokenizer

MARK = "MacftMark7"
"""Stands for a text, to see what a template does with it."""
QUESTION: Message = {"role": "user", "content": "MacftQuestion7"}
WAY_OUT = "Set data.chat_template=plain-tools, which keeps everything, or name a .jinja file"

_LONG = 1 << 20
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FAILURES = (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError)


class Renderer:
    def __init__(self, text: str, name: str, tokenizer: Tokenizer, today: datetime.date | None) -> None:
        self._name, self._apply, self._allowance = name, tokenizer.library.apply_chat_template, Allowance()
        self._limited(lambda: check_operations(text), 0)
        # Some templates print the date. A run keeps its first day's, so that it resumes on the same tokens.
        day = today or datetime.date.today()
        self._text = _TODAY.sub(lambda call: json.dumps(day.strftime(call[2])), text)
        self._ahead: dict[tuple[int, ...], tuple[str, list[Message]]] = {}

    def ahead(self, prompts: list[list[Message]]) -> None:
        """Renders short prompts in one call, which takes a third less time, for when these very messages come."""

        def render() -> Any:
            return self._apply(prompts, chat_template=self._text, add_generation_prompt=True, tokenize=False)

        self._ahead = {}
        with suppress(Refused):  # The row at fault will be named when it is rendered alone.
            texts = self._limited(render, len(prompts)) if prompts else []
            self._ahead = {tuple(map(id, m)): (text, m) for text, m in zip(texts, prompts) if len(text) <= _LONG}

    def __call__(self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
        if prompt and not tools and (known := self._ahead.get(tuple(map(id, messages)))):
            return known[0]

        def render() -> str:
            text = self._apply(messages, tools, chat_template=self._text, add_generation_prompt=prompt, tokenize=False)
            if len(text) > _LONG and len(text) > min(8 * len(str((messages, tools))), 3 * MAX_ROW_CHARACTERS):
                raise Runaway
            return str(text)

        return str(self._limited(render, len(messages) + len(tools or ())))

    def probe(self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
        """Nothing, if the template refuses them."""
        try:
            return self(messages, tools, prompt=prompt)
        except SkipRow:
            return ""

    def _limited(self, work: Callable[[], Any], items: int) -> Any:
        try:
            return self._allowance.run(work, items)
        except _FAILURES as error:
            raise Refused(first_line(error)) from None
        except Runaway:
            raise MacftError(
                f"The chat template ({self._name}) loops, recurses or writes without end, and was stopped. "
                "Set data.chat_template=plain, or name a .jinja file."
            ) from None


class Refused(SkipRow):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the chat template refuses it ({cause}). {WAY_OUT} that takes it")
        self.cause = cause


def tool_call(arguments: Any, name: str = "tool") -> dict[str, Any]:
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name: str = "tool") -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}

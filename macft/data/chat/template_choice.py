"""Resolving `data.chat_template` and `data.template_options`, for a model and for what its data turns out to hold."""

import datetime
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from macft.adapters.source import Source
from macft.data.chat.chat_template import SHIPPED, ChatTemplate
from macft.data.chat.template_options import reads, with_options
from macft.errors import MacftError, listing
from macft.models.base import BaseModel
from macft.models.tokenization.end_token import says_tuned
from macft.models.tokenization.loading import has_tokenizer
from macft.notices import notice

_THINKING_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class TemplateChoice:
    model: BaseModel
    setting: str = "model"
    options: dict[str, Any] = field(default_factory=dict)
    today: datetime.date | None = None
    has_tools: bool = False
    has_reasoning: bool = False
    turned_on: str | None = None
    """The option that macft set, because the data has reasoning."""

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(with_options(self.text, self.all_options), self._resolved, self.model.tokenizer, self.today)

    @property
    def all_options(self) -> dict[str, Any]:
        return self.options | ({self.turned_on: True} if self.turned_on else {})

    @cached_property
    def text(self) -> str:
        if self._resolved == "model":
            return str(self._own)
        path = SHIPPED.get(self._resolved, Path(self._resolved))
        if not path.is_file():
            raise MacftError(f"data.chat_template: {self.setting} is not a file, nor one of model, {listing(SHIPPED)}.")
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeError:
            raise MacftError(f"{path} should be saved as UTF-8.") from None

    def with_reasoning_on(self) -> "TemplateChoice | None":
        """None if the user has decided that, or no usual switch does it."""
        for name in () if self.turned_on or self.options.keys() & _THINKING_SWITCHES else _THINKING_SWITCHES:
            template = (choice := replace(self, turned_on=name)).template
            if template.prompt != self.template.prompt:
                return choice
        return None

    def announce(self) -> None:
        if self.setting == "auto" and self._resolved != "model":
            why = "seems to be a base model, which never learned its template's end of turn"
            notice(
                f"This model {why if self._own else 'has no chat template'}. "
                f"Using macft's {self._resolved} template, which is saved with the adapter."
            )
        if self.turned_on:
            notice(
                f"The data has reasoning, so data.template_options.{self.turned_on} is set to true. "
                "That is saved with the adapter, and used when it generates."
            )
        if unread := [name for name in self.options if not reads(self.text, name)]:
            notice(f"data.template_options: the chat template does not read {listing(unread)}.")

    @property
    def _own(self) -> str | None:
        own = self.model.tokenizer.library.chat_template
        return (
            own.get("tool_use" if self.has_tools else "default") or own.get("default") if isinstance(own, dict) else own
        )

    @cached_property
    def _resolved(self) -> str:
        if self.setting == "model" and not self._own:
            raise MacftError(
                f"{self.model.name} has no chat template. Set data.chat_template=plain, or name a .jinja file."
            )
        if self.setting != "auto":
            return self.setting
        if self._own and self._knows_its_end_of_turn(self._own):
            return "model"
        return "plain-tools" if self.has_tools or self.has_reasoning else "plain"

    def _knows_its_end_of_turn(self, text: str) -> bool:
        """A base model may ship its tuned sibling's template. Its configs then never stop at that end of turn."""
        if says_tuned(self.model.files.plain_name):
            return True
        end = ChatTemplate(with_options(text, self.options), "model", self.model.tokenizer).end_of_turn
        return end is None or end in self.model.tokenizer.stop_texts


def has_chat_template(source: Source) -> bool:
    """Whether a prompt goes through one. After tuning on plain text, it does if the base was taught to chat."""
    model = source.model
    if not has_tokenizer(model.tokenizer_folder) or not model.tokenizer.library.chat_template:
        return False
    return source.metadata.chat is not False or TemplateChoice(model, "auto").template.setting == "model"

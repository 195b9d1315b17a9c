"""Resolves `data.chat_template` and `data.template_options`, for a model and for what its data turns out to hold."""

import datetime
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from macft.adapters.source import Source
from macft.data.chat.sandbox import USE_PLAIN
from macft.data.chat.template import SHIPPED, ChatTemplate, reads_variable, with_options
from macft.errors import MacftError, listing
from macft.json_types import JsonObject
from macft.models.base import BaseModel
from macft.models.tokenization.end_token import says_tuned
from macft.models.tokenization.loading import has_tokenizer
from macft.notices import notice

_THINKING_OPTIONS = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class TemplateChoice:
    """Everything that decides which chat template a run uses. `template` is the outcome."""

    model: BaseModel
    setting: str = "model"
    """The value of `data.chat_template`."""
    options: JsonObject = field(default_factory=dict)
    """The value of `data.template_options`."""
    today: datetime.date | None = None
    """The date that the template prints, if it prints one."""
    has_tools: bool = False
    has_reasoning: bool = False
    thinking_option: str | None = None
    """The option that macft turned on, because the data has reasoning."""

    @cached_property
    def template(self) -> ChatTemplate:
        text = with_options(self.text, self.all_options)
        return ChatTemplate(text, self._resolved_setting, self.model.tokenizer, self.today)

    @property
    def all_options(self) -> JsonObject:
        """The user's options, with the one that macft turned on."""
        options = dict(self.options)
        if self.thinking_option:
            options[self.thinking_option] = True
        return options

    @cached_property
    def text(self) -> str:
        """The chosen template's Jinja source, before the options are added."""
        if self._resolved_setting == "model":
            return str(self._model_template)
        path = SHIPPED.get(self._resolved_setting, Path(self._resolved_setting))
        if not path.is_file():
            raise MacftError(f"data.chat_template: {self.setting} is not a file, nor one of model, {listing(SHIPPED)}.")
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeError:
            raise MacftError(f"{path} should be saved as UTF-8.") from None

    def with_reasoning_on(self) -> "TemplateChoice | None":
        """Returns this choice with reasoning turned on, or None if the user has decided that or no option does it."""
        if self.thinking_option or self.options.keys() & _THINKING_OPTIONS:
            return None
        for name in _THINKING_OPTIONS:
            choice = replace(self, thinking_option=name)
            if choice.template.sample_prompt != self.template.sample_prompt:
                return choice
        return None

    def announce(self) -> None:
        """Tells the user what macft chose for them, and which of their options have no effect."""
        if self.setting == "auto" and self._resolved_setting != "model":
            reason = "has no chat template"
            if self._model_template:
                reason = "seems to be a base model, which never learned its template's end of turn"
            notice(
                f"This model {reason}. Using macft's {self._resolved_setting} template, "
                "which is saved with the adapter."
            )
        if self.thinking_option:
            notice(
                f"The data has reasoning, so data.template_options.{self.thinking_option} is set to true. "
                "That is saved with the adapter, and used when it generates."
            )
        unread = [name for name in self.options if not reads_variable(self.text, name)]
        if unread:
            notice(f"data.template_options: the chat template does not read {listing(unread)}.")

    @property
    def _model_template(self) -> str | None:
        """The template that comes with the model. Some have several, by name."""
        templates = self.model.tokenizer.library.chat_template
        if not isinstance(templates, dict):
            return templates
        if self.has_tools and templates.get("tool_use"):
            return templates["tool_use"]
        return templates.get("default")

    @cached_property
    def _resolved_setting(self) -> str:
        """The setting, with `auto` decided."""
        if self.setting == "model" and not self._model_template:
            raise MacftError(f"{self.model.name} has no chat template. {USE_PLAIN}")
        if self.setting != "auto":
            return self.setting
        if self._model_template and self._knows_its_end_of_turn(self._model_template):
            return "model"
        if self.has_tools or self.has_reasoning:
            return "plain-tools"
        return "plain"

    def _knows_its_end_of_turn(self, text: str) -> bool:
        """Tells whether the model was trained with this template.

        A base model may ship its tuned sibling's template. Its configs then never stop at that end of turn.
        """
        if says_tuned(self.model.files.plain_name):
            return True
        template = ChatTemplate(with_options(text, self.options), "model", self.model.tokenizer)
        return template.end_of_turn is None or template.end_of_turn in self.model.tokenizer.stop_texts


def known_template(model: BaseModel, today: datetime.date | None = None) -> ChatTemplate | None:
    """Returns the template in which a model has learned to chat, or None for a base model."""
    template = TemplateChoice(model, "auto", today=today).template
    return template if template.setting == "model" else None


def has_chat_template(source: Source) -> bool:
    """Tells whether a prompt goes through a template. After tuning on plain text, it does if the base could chat."""
    model = source.model
    if not has_tokenizer(model.tokenizer_folder) or not model.tokenizer.library.chat_template:
        return False
    if source.metadata.chat is False:
        return known_template(model) is not None
    return True

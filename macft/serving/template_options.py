"""Turns a request's `chat_template_kwargs` and `reasoning_effort` into variables of the model's chat template."""

from macft.data.chat.template import ChatTemplate, reads_variable
from macft.json_types import JsonObject
from macft.serving.errors import ApiError
from macft.serving.schemas import ChatBody

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_EFFORT = "reasoning_effort"


def template_options(body: ChatBody, template: ChatTemplate | None) -> JsonObject:
    """Returns the variables to set. One that the template would ignore is refused, unless it asks for what is so."""
    requested: JsonObject = dict(body.chat_template_kwargs or {})
    if body.enable_thinking is not None:
        requested.setdefault("enable_thinking", body.enable_thinking)

    options = {}
    if body.reasoning_effort is not None:
        options = _effort_options(body.reasoning_effort, template)
    for name, value in requested.items():
        if _reads(template, name):
            options[name] = value
        elif name not in _THINKING_SWITCHES or bool(value) != _reasons(template):
            message = f"This model's chat template has no variable {name}. Leave it out."
            raise ApiError(400, message, "unsupported_parameter", "chat_template_kwargs")
    return options


def _effort_options(effort: str, template: ChatTemplate | None) -> JsonObject:
    """A template that has only a switch reasons at every effort but `none`."""
    should_reason = effort != "none"
    options: JsonObject = {}
    switches = [name for name in _THINKING_SWITCHES if _reads(template, name)]
    if switches:
        options[switches[0]] = should_reason
    if _reads(template, _EFFORT) and (should_reason or not switches):
        options[_EFFORT] = effort
    if not options and (should_reason or _reasons(template)):
        message = f"This model's chat template has no setting for {_EFFORT}. Leave it out."
        raise ApiError(400, message, "unsupported_parameter", _EFFORT)
    return options


def _reads(template: ChatTemplate | None, name: str) -> bool:
    return template is not None and reads_variable(template.text, name)


def _reasons(template: ChatTemplate | None) -> bool:
    return template is not None and template.takes_reasoning

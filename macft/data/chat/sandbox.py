"""Runs a chat template through transformers' `apply_chat_template`, within limits on its time and memory.

A template comes with a downloaded model, and Jinja's own sandbox bounds neither. So a thread watches each rendering,
and interrupts one that runs away. A single operation cannot be interrupted, so the few that can do any amount of
work are sized from the template's text beforehand.
"""

import ctypes
import datetime
import json
import math
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import jinja2
import psutil
from jinja2 import nodes

from macft.data.chat.messages import IMAGE_MARK, Message
from macft.data.chat.probes import QUESTION_TEXT
from macft.data.chat.tools import Tools
from macft.data.reading.rows import MAX_ROW_CHARACTERS, SkipRow
from macft.errors import MacftError, first_line
from macft.models.tokenization.tokenizer import Tokenizer

Result = TypeVar("Result")

USE_PLAIN = "Set data.chat_template=plain, or name a .jinja file."
"""The advice for a template that cannot be used at all."""
USE_PLAIN_TOOLS = "Set data.chat_template=plain-tools, which keeps everything, or name a .jinja file"
"""The advice for a template that cannot render some rows."""

# Each message and tool earns a template some hundred times the time that a real one needs.
_SECONDS_PER_ITEM = 0.01
_SPARE_SECONDS = 3.0
_TICK_SECONDS = 0.05
_WATCHDOG_IDLE_SECONDS = 1.0
_MAX_MEMORY_GROWTH = 1 << 28
_MAX_TEMPLATE_CHARACTERS = 1 << 19
_MAX_COMPUTED_SIZE = 1 << 26
_MAX_EXPONENT = 32
# An output that is longer than this must be in proportion to its input.
_LONG_OUTPUT_CHARACTERS = 1 << 20
_MAX_OUTPUT_RATIO = 8

# The filters and methods whose work grows with a number that they are given.
_SIZED_CALLS = {
    "batch", "center", "expandtabs", "format", "indent", "ljust", "rjust", "round", "slice", "tojson", "zfill"
}  # fmt: skip
_WIDE_FORMAT = re.compile(r"(%[-+ #0]*\.?|\{[^{}]{0,40}:[^{}]{0,4}?)[1-9]\d{7}")
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError)


class TemplateRefusal(SkipRow):
    """The template raised an error for these messages."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the chat template refuses it ({cause}). {USE_PLAIN_TOOLS} that takes it")
        self.cause = cause


class _Runaway(BaseException):
    """The template is past a limit. This is not an `Exception`, which Jinja would catch."""


class _Prefetched(NamedTuple):
    text: str
    messages: list[Message]
    """They are held so that no other object can take their `id`s."""


class Renderer:
    """Renders messages with one template. It is the only way from messages to text."""

    def __init__(self, text: str, name: str, tokenizer: Tokenizer, today: datetime.date | None) -> None:
        self._name = name
        self._apply_chat_template = tokenizer.library.apply_chat_template
        self._budget = _TimeBudget(_SPARE_SECONDS)
        self._prefetched: dict[tuple[int, ...], _Prefetched] = {}
        self.needs_parts = False
        """Whether the template reads even a plain text only as a list of parts, as some for images do."""
        self._run_within_limits(lambda: _check_operations(text), 0)
        # Some templates print the date. A run keeps its first day's, so that it resumes on the same tokens.
        day = today or datetime.date.today()
        self._text = _DATE_CALL.sub(lambda call: json.dumps(day.strftime(call["format"])), text)

    def __call__(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        """Renders the messages. `prompt` is transformers' `add_generation_prompt`."""
        if prompt and not tools:
            prefetched = self._prefetched.get(tuple(map(id, messages)))
            if prefetched:
                return prefetched.text
        messages = [self._as_template_takes(message) for message in messages]

        def render() -> str:
            text = self._apply_chat_template(
                messages, tools, chat_template=self._text, add_generation_prompt=prompt, tokenize=False
            )
            if len(text) > _LONG_OUTPUT_CHARACTERS:
                input_length = len(str((messages, tools)))
                if len(text) > min(_MAX_OUTPUT_RATIO * input_length, 3 * MAX_ROW_CHARACTERS):
                    raise _Runaway
            return str(text)

        return self._run_within_limits(render, len(messages) + len(tools or ()))

    def probe(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        """Renders the messages, or returns an empty text if the template refuses them."""
        try:
            return self(messages, tools, prompt=prompt)
        except SkipRow:
            return ""

    def prefetch(self, prompts: list[list[Message]]) -> None:
        """Renders short prompts in one call, which takes a third less time, for when these very messages come."""
        self._prefetched = {}
        if not prompts or self.needs_parts:
            return

        def render() -> list[str]:
            return self._apply_chat_template(
                prompts, chat_template=self._text, add_generation_prompt=True, tokenize=False
            )

        with suppress(TemplateRefusal):  # The row at fault will be named when it is rendered alone.
            texts = self._run_within_limits(render, len(prompts))
            for text, messages in zip(texts, prompts):
                if len(text) <= _LONG_OUTPUT_CHARACTERS:
                    self._prefetched[tuple(map(id, messages))] = _Prefetched(text, messages)

    def _as_template_takes(self, message: Message) -> Message:
        """Turns a text into a list of parts if the template needs that, or has its own way to write the images."""
        content = message["content"]
        if isinstance(content, str) and (self.needs_parts or (IMAGE_MARK in content and self._writes_images)):
            return message | {"content": _as_parts(content)}
        return message

    @cached_property
    def _writes_images(self) -> bool:
        """Whether the template writes something for an image part. One that knows no parts may print their list."""

        def rendered(content: str) -> str:
            return self.probe([{"role": "user", "content": _as_parts(content)}], prompt=True)

        with_image = rendered(IMAGE_MARK + QUESTION_TEXT)
        prints_the_list = re.search(r"""["']type["']""", with_image)
        return QUESTION_TEXT in with_image and not prints_the_list and with_image != rendered(QUESTION_TEXT)

    def _run_within_limits(self, work: Callable[[], Result], item_count: int) -> Result:
        self._budget.seconds = min(self._budget.seconds, _SPARE_SECONDS) + item_count * _SECONDS_PER_ITEM
        thread = threading.get_ident()
        try:
            _WATCHDOG.begin(thread, self._budget)
            try:
                return work()
            finally:
                _WATCHDOG.end(thread)
        except (_Runaway, RecursionError, MemoryError, OverflowError):
            raise MacftError(
                f"The chat template ({self._name}) loops, recurses or writes without end, and was stopped. {USE_PLAIN}"
            ) from None
        except _TEMPLATE_ERRORS as error:
            raise TemplateRefusal(first_line(error)) from None


def _as_parts(content: str) -> list[dict[str, str]]:
    parts = []
    for piece in re.split(f"({IMAGE_MARK})", content):
        if piece == IMAGE_MARK:
            parts.append({"type": "image"})
        elif piece or not content:
            parts.append({"type": "text", "text": piece})
    return parts


@dataclass
class _TimeBudget:
    """The time that a template has left. It carries over, so one that is slow on every row is stopped too."""

    seconds: float


@dataclass(slots=True)
class _Rendering:
    budget: _TimeBudget
    first_resident_bytes: int | None = None
    """The process's memory at the first tick that this rendering lasted to."""


class _Watchdog:
    """A thread that raises `_Runaway` in any thread whose rendering is past its time or memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._renderings: dict[int, _Rendering] = {}
        self._interrupted: set[int] = set()

    def begin(self, thread: int, budget: _TimeBudget) -> None:
        with self._lock:
            self._renderings[thread] = _Rendering(budget)
            if self._thread is None or not self._thread.is_alive():  # A forked process has lost its threads.
                self._thread = threading.Thread(target=self._watch, daemon=True)
                self._thread.start()

    def end(self, thread: int) -> None:
        with self._lock:
            self._renderings.pop(thread, None)
            if thread in self._interrupted:
                self._interrupted.remove(thread)
                _set_async_exception(thread, None)  # It may have finished before the exception arrived.

    def _watch(self) -> None:
        idle_ticks = 0
        while True:
            time.sleep(_TICK_SECONDS)  # Ticks are counted, and not the clock, so that a machine may sleep.
            with self._lock:
                idle_ticks = 0 if self._renderings else idle_ticks + 1
                if idle_ticks * _TICK_SECONDS > _WATCHDOG_IDLE_SECONDS:
                    self._thread = None
                    return
                for thread, rendering in self._renderings.items():
                    self._charge_tick(thread, rendering)

    def _charge_tick(self, thread: int, rendering: _Rendering) -> None:
        rendering.budget.seconds -= _TICK_SECONDS
        resident_bytes = psutil.Process().memory_info().rss
        if rendering.first_resident_bytes is None:
            rendering.first_resident_bytes = resident_bytes
        growth = resident_bytes - rendering.first_resident_bytes
        if rendering.budget.seconds < 0 or growth > _MAX_MEMORY_GROWTH:
            self._interrupted.add(thread)
            _set_async_exception(thread, _Runaway)


_WATCHDOG = _Watchdog()


def _set_async_exception(thread: int, error: type[BaseException] | None) -> None:
    """Has another thread raise `error`. None cancels one that it has not raised yet."""
    exception = None if error is None else ctypes.py_object(error)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), exception)


def _check_operations(template: str) -> None:
    """Raises `_Runaway` if a template's own numbers make a power, a repetition or a padding enormous."""
    if len(template) > _MAX_TEMPLATE_CHARACTERS or _WIDE_FORMAT.search(template):
        raise _Runaway
    if re.search(r"\*|\d{5}", template):
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        _checked_size(environment.parse(_GENERATION_TAG.sub("", template)), {})


def _checked_size(node: nodes.Node, variable_sizes: dict[str, float]) -> float:
    """Returns the largest number or length that literals give to a node. What comes from the chat counts as 1."""
    child_sizes = [_checked_size(child, variable_sizes) for child in node.iter_child_nodes()]
    size = max(child_sizes, default=1.0)
    if isinstance(node, nodes.Const):
        # The cap keeps an integer within what a float can hold.
        size = len(node.value) if isinstance(node.value, str) else min(abs(node.value or 0), 1e300)
    elif isinstance(node, nodes.Name):
        size = max(size, variable_sizes.get(node.name, 1))
    elif isinstance(node, nodes.Getattr):
        size = max(size, variable_sizes.get(node.attr, 1))
    elif isinstance(node, nodes.Keyword):
        variable_sizes[node.key] = size
    elif isinstance(node, nodes.Assign):
        # The target is a namespace's attribute, or a variable.
        target = getattr(node.target, "attr", "") or getattr(node.target, "name", "")
        variable_sizes[target] = size
    elif isinstance(node, nodes.Mul):
        size = math.prod(child_sizes)
    elif isinstance(node, nodes.Pow):
        base, exponent = child_sizes
        if exponent > _MAX_EXPONENT or base > _MAX_COMPUTED_SIZE:
            raise _Runaway
        size = max(base, 2) ** exponent

    if size > _MAX_COMPUTED_SIZE and _work_grows_with_size(node):
        raise _Runaway
    return max(size, 1)


def _work_grows_with_size(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Mul | nodes.Pow):
        return True
    if isinstance(node, nodes.Call):
        return getattr(node.node, "attr", "") in _SIZED_CALLS
    return getattr(node, "name", "") in _SIZED_CALLS

"""Calling a scorer function of the user's, which takes macft's arguments or those of a TRL reward function."""

import asyncio
import copy
import inspect
import numbers
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import CodeType, SimpleNamespace

import numpy as np

from macft.data.chat.messages import is_chat
from macft.data.chat.reasoning import ANY_TAG
from macft.data.reading import columns as names
from macft.data.reading.columns import matching
from macft.data.reading.rows import Row
from macft.errors import MacftError, first_line

Function = Callable[..., object]
_LARGEST_SCORE = float(np.finfo(np.float32).max)


class ScorerFailed(MacftError):
    """The user's function did. Training saves before it stops."""


@dataclass(frozen=True)
class Attempt:
    """An answer of the model's, with what it is scored by."""

    answer: str
    """With no reasoning and no markers, and with any tool calls as JSON."""
    expected: str | None = None
    row: Row | None = None
    raw_answer: str = ""
    """As the model wrote it."""
    token_ids: Sequence[int] = ()


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class that reward functions read."""

    global_step: int = 0
    max_steps: int = 0


class UserFunction:
    def __init__(self, name: str, function: Function) -> None:
        self._name = name
        self._function = function
        signature = inspect.signature(function)
        self._parameters = signature.parameters
        self._takes_any_keyword = any(own.kind is own.VAR_KEYWORD for own in self._parameters.values())
        self._takes_raw_answer = "raw_answer" in self._parameters
        takes_answer_and_row = _can_bind(signature, "", {}, **{"raw_answer": ""} if self._takes_raw_answer else {})
        self._is_for_trl = "completions" in self._parameters or (self._takes_any_keyword and not takes_answer_and_row)
        if not self._is_for_trl and not takes_answer_and_row:
            raise MacftError(
                f"The scorer {name} takes {signature}. It should take (answer, row), or as in TRL "
                "(completions, **kwargs)."
            )
        # It would look in vain: the plain answer never has such a tag.
        self._looks_for_reasoning = not self._takes_raw_answer and any(map(ANY_TAG.search, _texts_in(function)))

    def __call__(self, attempts: Sequence[Attempt], state: TrainerState) -> list[float]:
        rows = [attempt.row for attempt in attempts if attempt.row]
        assert len(rows) == len(attempts)
        if self._is_for_trl:
            return self._as_in_trl(attempts, rows, state) if rows else []
        scores = []
        for attempt, row in zip(attempts, rows):
            answer = attempt.raw_answer if self._looks_for_reasoning else attempt.answer
            more = {"raw_answer": attempt.raw_answer} if self._takes_raw_answer else {}
            scores.append(self._checked(self._run(row.place, answer, copy.deepcopy(row.fields), **more), row))
        return scores

    def _as_in_trl(self, attempts: Sequence[Attempt], rows: list[Row], state: TrainerState) -> list[float]:
        """One call for all answers, with a list for each column. None adds nothing to an answer's reward."""
        columns = dict.fromkeys(column for row in rows for column in row.fields)
        prompts = copy.deepcopy([_prompt(row) for row in rows])
        arguments: dict[str, object] = {
            column: copy.deepcopy([row.fields.get(column) for row in rows]) for column in columns
        }
        arguments |= {
            "prompts": prompts,
            "completions": [
                [{"role": "assistant", "content": attempt.raw_answer}] if is_chat(prompt) else attempt.raw_answer
                for attempt, prompt in zip(attempts, prompts)
            ],
            "completion_ids": [list(attempt.token_ids) for attempt in attempts],
            "trainer_state": SimpleNamespace(**vars(state)),
            "log_extra": _ignore,
            "log_metric": _ignore,
        }
        if not self._takes_any_keyword:
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        place = rows[0].place + (", or a row scored with it" if any(row is not rows[0] for row in rows) else "")
        result = self._run(place, **arguments)
        scores = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(scores, list | tuple) or len(scores) != len(rows):
            raise ScorerFailed(
                f"{place}: the scorer {self._name} gave {repr(result)[:60]}, and not a list of {len(rows)} rewards."
            )
        return [0.0 if score is None else self._checked(score, row) for score, row in zip(scores, rows)]

    def _run(self, place: str, /, *args: object, **kwargs: object) -> object:
        try:
            result = self._function(*args, **kwargs)
            if inspect.iscoroutine(result):
                with ThreadPoolExecutor(1) as pool:  # A notebook's own thread has an event loop already.
                    return pool.submit(asyncio.run, result).result()
            return result
        except Exception as error:
            problem = f"raised {type(error).__name__}: {first_line(error)}"
            raise ScorerFailed(f"{place}: the scorer {self._name} {problem}.") from error

    def _checked(self, score: object, row: Row) -> float:
        if not isinstance(score, numbers.Real | np.bool_) or not abs(float(score)) <= _LARGEST_SCORE:
            raise ScorerFailed(
                f"{row.place}: the scorer {self._name} gave {repr(score)[:60]}, which is no finite number."
            )
        return float(score)


def _can_bind(signature: inspect.Signature, *args: object, **kwargs: object) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _texts_in(function: Function) -> Iterator[str]:
    """The strings and patterns that its code spells out or names, apart from its docstring."""
    codes = [function.__code__] if inspect.isfunction(function) else []
    for code in codes:
        named = (getattr(function, "__globals__", {}).get(name) for name in code.co_names)
        for value in (*code.co_consts, *named):
            if isinstance(value, CodeType):
                codes.append(value)
            text = value.pattern if isinstance(value, re.Pattern) else value
            if isinstance(text, str) and text != function.__doc__:
                yield text


def _prompt(row: Row) -> object:
    """As the row has it. A whole chat is given without its answer."""
    for column in matching(row.fields, names.MESSAGES):
        if is_chat(chat := row.fields[column]):
            return chat[:-1] if chat[-1].get("role", chat[-1].get("from")) in ("assistant", "gpt") else chat
    columns = matching(row.fields, names.PROMPT) or matching(row.fields, ("input", "problem", *names.TEXT))
    return row.fields[columns[0]] if columns else None


def _ignore(*_: object, **__: object) -> None:
    """In the place of TRL's functions for logging."""

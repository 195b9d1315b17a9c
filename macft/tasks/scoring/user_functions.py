"""Calls the user's own scorer function, which may be written in either of two ways.

- For macft: `score(answer, row)` returns one number. It may also take `raw_answer`.
- For TRL: `reward(completions, **kwargs)` returns a list, and is given a list for each column of the data.
"""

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
from macft.data.reading import columns as column_names
from macft.data.reading.columns import matching
from macft.data.reading.rows import Row
from macft.errors import MacftError, first_line

ScorerFunction = Callable[..., object]

# Scores are gathered across ranks as float32.
_MAX_SCORE = float(np.finfo(np.float32).max)


class ScorerFailed(MacftError):
    """The user's function raised, or returned no score. Training saves a checkpoint before it stops."""


@dataclass(frozen=True)
class ScorerInput:
    """A generated answer, with everything that a scorer may look at."""

    answer: str
    """The answer with no reasoning and no markers, and with any tool calls as JSON."""
    expected: str | None = None
    row: Row | None = None
    raw_answer: str = ""
    """The answer as the model wrote it."""
    token_ids: Sequence[int] = ()


@dataclass(frozen=True)
class TrainingProgress:
    """The fields of transformers' `TrainerState` that reward functions read."""

    global_step: int = 0
    max_steps: int = 0


class UserFunction:
    """Calls a function in the way that its signature asks for, and names the row if it fails."""

    def __init__(self, name: str, function: ScorerFunction) -> None:
        self._name = name
        self._function = function
        signature = inspect.signature(function)
        self._parameters = signature.parameters
        kinds = [parameter.kind for parameter in self._parameters.values()]
        self._takes_any_keyword = inspect.Parameter.VAR_KEYWORD in kinds
        self._takes_raw_answer = "raw_answer" in self._parameters

        takes_answer_and_row = _can_bind(signature, "", {}, **self._optional_arguments(raw_answer=""))
        self._is_for_trl = "completions" in self._parameters or (self._takes_any_keyword and not takes_answer_and_row)
        if not self._is_for_trl and not takes_answer_and_row:
            raise MacftError(
                f"The scorer {name} takes {signature}. It should take (answer, row), or as in TRL "
                "(completions, **kwargs)."
            )
        # A function that looks for a tag such as </think> would never find one in the plain answer. Unless it asks
        # for both, it is given the raw answer instead.
        self._wants_raw_as_answer = not self._takes_raw_answer and _mentions_reasoning_tag(function)

    def __call__(self, inputs: Sequence[ScorerInput], state: TrainingProgress) -> list[float]:
        """Returns one score for each answer. The function gets copies of the rows, so that it cannot change them."""
        if not inputs:
            return []
        rows = [item.row for item in inputs if item.row]
        assert len(rows) == len(inputs)
        if self._is_for_trl:
            return self._score_all_as_trl_does(inputs, rows, state)
        return [self._score_one(item, row) for item, row in zip(inputs, rows)]

    def _optional_arguments(self, raw_answer: str) -> dict[str, str]:
        if self._takes_raw_answer:
            return {"raw_answer": raw_answer}
        return {}

    def _score_one(self, item: ScorerInput, row: Row) -> float:
        answer = item.raw_answer if self._wants_raw_as_answer else item.answer
        fields = copy.deepcopy(row.fields)
        score = self._call(row.place, answer, fields, **self._optional_arguments(item.raw_answer))
        return self._checked(score, row)

    def _score_all_as_trl_does(
        self, inputs: Sequence[ScorerInput], rows: list[Row], state: TrainingProgress
    ) -> list[float]:
        """Makes one call for all answers. A None among the results adds nothing to that answer's reward."""
        arguments = _trl_arguments(inputs, rows, state)
        if not self._takes_any_keyword:
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        place = rows[0].place
        if any(row is not rows[0] for row in rows):
            place += ", or a row scored with it"

        result = self._call(place, **arguments)
        scores = result.tolist() if hasattr(result, "tolist") else result  # It may be an array or a tensor.
        if not isinstance(scores, list | tuple) or len(scores) != len(rows):
            raise ScorerFailed(
                f"{place}: the scorer {self._name} gave {repr(result)[:60]}, and not a list of {len(rows)} rewards."
            )
        return [0.0 if score is None else self._checked(score, row) for score, row in zip(scores, rows)]

    def _call(self, place: str, /, *args: object, **kwargs: object) -> object:
        """Calls the function, and waits for it if it is async. `place` names the row in an error."""
        try:
            result = self._function(*args, **kwargs)
            if inspect.iscoroutine(result):
                with ThreadPoolExecutor(1) as pool:  # A notebook's own thread already runs an event loop.
                    return pool.submit(asyncio.run, result).result()
            return result
        except Exception as error:
            problem = f"raised {type(error).__name__}: {first_line(error)}"
            raise ScorerFailed(f"{place}: the scorer {self._name} {problem}.") from error

    def _checked(self, score: object, row: Row) -> float:
        """Returns a score as a float, and refuses anything but a finite number."""
        # NaN fails the comparison too.
        if isinstance(score, numbers.Real | np.bool_) and abs(float(score)) <= _MAX_SCORE:
            return float(score)
        raise ScorerFailed(
            f"{row.place}: the scorer {self._name} gave {repr(score)[:60]}, which is not a finite number."
        )


def _can_bind(signature: inspect.Signature, *args: object, **kwargs: object) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _mentions_reasoning_tag(function: ScorerFunction) -> bool:
    return any(ANY_TAG.search(text) for text in _strings_used_by(function))


def _strings_used_by(function: ScorerFunction) -> Iterator[str]:
    """Yields the strings and regular expressions among a function's constants and globals, but for its docstring."""
    if not inspect.isfunction(function):
        return
    unvisited = [function.__code__]
    while unvisited:
        code = unvisited.pop()
        global_values = [function.__globals__.get(name) for name in code.co_names]
        for value in (*code.co_consts, *global_values):
            if isinstance(value, CodeType):  # It is a nested function or a comprehension.
                unvisited.append(value)
            text = value.pattern if isinstance(value, re.Pattern) else value
            if isinstance(text, str) and text != function.__doc__:
                yield text


def _trl_arguments(inputs: Sequence[ScorerInput], rows: list[Row], state: TrainingProgress) -> dict[str, object]:
    """Returns the keyword arguments that TRL's `GRPOTrainer` gives a reward function."""
    arguments: dict[str, object] = {}
    for row in rows:
        for column in row.fields:
            if column not in arguments:
                arguments[column] = copy.deepcopy([other.fields.get(column) for other in rows])

    prompts = copy.deepcopy([_original_prompt(row) for row in rows])
    completions: list[object] = []
    for item, prompt in zip(inputs, prompts):
        if is_chat(prompt):
            completions.append([{"role": "assistant", "content": item.raw_answer}])
        else:
            completions.append(item.raw_answer)
    return arguments | {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [list(item.token_ids) for item in inputs],
        "trainer_state": SimpleNamespace(**vars(state)),
        "log_extra": _ignore,
        "log_metric": _ignore,
    }


def _original_prompt(row: Row) -> object:
    """Returns the prompt as the row has it, in text or as messages. A chat loses the answer that it ends with."""
    for column in matching(row.fields, column_names.MESSAGES):
        messages = row.fields[column]
        if not is_chat(messages):
            continue
        last_message = messages[-1]
        last_role = last_message.get("role", last_message.get("from"))
        if last_role in ("assistant", "gpt"):
            return messages[:-1]
        return messages

    prompt_columns = matching(row.fields, column_names.PROMPT)
    if not prompt_columns:
        prompt_columns = matching(row.fields, ("input", "problem", *column_names.TEXT))
    if not prompt_columns:
        return None
    return row.fields[prompt_columns[0]]


def _ignore(*_args: object, **_kwargs: object) -> None:
    """Stands in for the logging functions that TRL passes."""

"""Scorers: each gives an answer a number, by the row's own answer or by a function of the user's."""

import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from macft.data.reading.rows import Row
from macft.errors import MacftError, first_line, listing, suggestion
from macft.recipe import FUNCTION_IN_MEMORY, SCORERS
from macft.tasks.comparisons import COMPARISONS
from macft.tasks.user_functions import Attempt, Function, TrainerState, UserFunction

_NOT_TRAINING = TrainerState()


@dataclass(frozen=True)
class Scorer:
    name: str
    function: UserFunction | None = None
    """The user's. The others compare with the row's own answer."""
    parts: tuple["Scorer", ...] = ()
    """For a sum of several."""

    @property
    def reads_rows(self) -> bool:
        return bool(self.function) or any(part.function for part in self.parts)

    @property
    def lack(self) -> str:
        """What is wrong with a row's own answer that it cannot compare with."""
        return COMPARISONS[self.name].lack if self.name in COMPARISONS else "lacks what it compares"

    def can_score(self, expected: str | None) -> bool:
        if self.parts:
            return all(part.can_score(expected) for part in self.parts)
        return bool(self.function) or (expected is not None and COMPARISONS[self.name].can_score(expected))

    def scores(self, attempts: Sequence[Attempt], state: TrainerState = _NOT_TRAINING) -> list[float]:
        if self.parts:
            return [sum(terms) for terms in zip(*(part.scores(attempts, state) for part in self.parts))]
        if self.function:
            return self.function(attempts, state)
        return [COMPARISONS[self.name].score(attempt.answer, attempt.expected or "") for attempt in attempts]

    def __call__(self, answer: str, expected: str | None, row: Row | None) -> float:
        """For one answer that has no reasoning."""
        return self.scores([Attempt(answer, expected, row, raw_answer=answer)])[0]


def open_scorer(given: str | Function | list[str | Function]) -> Scorer:
    """This runs the file that `FILE.py:NAME` names. So it is never called with what a stored run says."""
    if isinstance(given, list):
        parts = tuple(map(open_scorer, given))
        return Scorer(" + ".join(part.name for part in parts), None, parts) if len(parts) > 1 else parts[0]
    if callable(given):
        name = getattr(given, "__name__", "function")
        return Scorer(name, UserFunction(name, given))
    if (word := given.strip().lower()) in SCORERS:
        return Scorer(word)
    if given == FUNCTION_IN_MEMORY:
        raise MacftError("This run's scorer was a function given in Python. Give it again, or name it as FILE.py:NAME.")
    file, _, name = given.rpartition(":")
    if not file.lower().endswith(".py"):
        raise MacftError(
            f"There is no scorer {given[:80]}. There are {listing(SCORERS)}, and FILE.py:NAME for a function of your "
            f"own.{suggestion(given, SCORERS)}"
        )
    if not (path := Path(file).expanduser()).is_file():
        raise MacftError(f"There is no file {file}, for the scorer {name}.")
    sys.path.append(folder := str(path.resolve().parent))  # It may import the files beside it.
    try:
        defined = runpy.run_path(str(path), run_name="macft_scorer")
    except (Exception, SystemExit) as error:
        raise MacftError(f"Cannot run {file}: {type(error).__name__}: {first_line(error)}.") from error
    finally:
        sys.path.remove(folder)
    if not callable(defined.get(name)):
        raise MacftError(f"{file} has no function {name}.{suggestion(name, defined)}")
    return Scorer(f"{path.name}:{name}", UserFunction(f"{path.name}:{name}", defined[name]))

"""Opens the scorer that a setting names. A scorer gives a generated answer a number, as a metric or as a reward."""

import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from macft.data.reading.rows import Row
from macft.errors import MacftError, first_line, suggestion
from macft.recipe_values import FUNCTION_IN_MEMORY, SCORERS, unknown_scorer_message
from macft.tasks.scoring.builtin_scorers import BUILTIN_SCORERS
from macft.tasks.scoring.user_functions import ScorerFunction, ScorerInput, TrainingProgress, UserFunction

_NOT_TRAINING = TrainingProgress()


@dataclass(frozen=True)
class Scorer:
    """The user's function, a sum of several scorers, or else the built-in scorer that has this name."""

    name: str
    function: UserFunction | None = None
    terms: tuple["Scorer", ...] = ()
    """The scorers that it adds up."""

    @property
    def reads_rows(self) -> bool:
        """Whether it needs each answer's original row, as the user's functions do."""
        if self.terms:
            return any(term.reads_rows for term in self.terms)
        return self.function is not None

    @property
    def unscorable_reason(self) -> str:
        """The words that complete "the expected answer ..." where `can_score` is false."""
        if self.name in BUILTIN_SCORERS:
            return BUILTIN_SCORERS[self.name].unscorable_reason
        return "lacks what it compares"

    def can_score(self, expected: str | None) -> bool:
        """Tells whether a row with this expected answer can be scored. The user's functions need none."""
        if self.terms:
            return all(term.can_score(expected) for term in self.terms)
        if self.function:
            return True
        return expected is not None and BUILTIN_SCORERS[self.name].can_score(expected)

    def scores(self, inputs: Sequence[ScorerInput], state: TrainingProgress = _NOT_TRAINING) -> list[float]:
        """Returns one score for each answer."""
        if self.terms:
            scores_by_term = [term.scores(inputs, state) for term in self.terms]
            return [sum(answer_scores) for answer_scores in zip(*scores_by_term)]
        if self.function:
            return self.function(inputs, state)
        builtin = BUILTIN_SCORERS[self.name]
        return [builtin.score(item.answer, item.expected or "") for item in inputs]

    def __call__(self, answer: str, expected: str | None, row: Row | None) -> float:
        """Scores one answer that has no reasoning."""
        (score,) = self.scores([ScorerInput(answer, expected, row, raw_answer=answer)])
        return score


def open_scorer(setting: str | ScorerFunction | list[str | ScorerFunction]) -> Scorer:
    """Opens a built-in scorer's name, a function, `FILE.py:NAME`, or a list of those to add up.

    This runs FILE.py. So it must never be called with a setting that comes from a stored run.
    """
    if isinstance(setting, list):
        terms = tuple(map(open_scorer, setting))
        if len(terms) == 1:
            return terms[0]
        return Scorer(" + ".join(term.name for term in terms), terms=terms)
    if callable(setting):
        name = getattr(setting, "__name__", "function")
        return Scorer(name, UserFunction(name, setting))

    builtin_name = setting.strip().lower()
    if builtin_name in SCORERS:
        return Scorer(builtin_name)
    if setting == FUNCTION_IN_MEMORY:
        raise MacftError("This run's scorer was a function given in Python. Give it again, or name it as FILE.py:NAME.")
    if not names_a_file(setting):
        raise MacftError(unknown_scorer_message(setting))
    file, _, function_name = setting.rpartition(":")
    return _load_scorer(file, function_name)


def names_a_file(setting: object) -> bool:
    """Tells whether a scorer's setting has the form `FILE.py:NAME`."""
    return isinstance(setting, str) and setting.rpartition(":")[0].lower().endswith(".py")


def _load_scorer(file: str, function_name: str) -> Scorer:
    """Runs a Python file, and wraps the function of this name that it defines."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise MacftError(f"There is no file {file}, for the scorer {function_name}.")
    folder = str(path.resolve().parent)
    sys.path.append(folder)  # It may import the files beside it.
    try:
        namespace = runpy.run_path(str(path), run_name="macft_scorer")
    except (Exception, SystemExit) as error:
        raise MacftError(f"Cannot run {file}: {type(error).__name__}: {first_line(error)}.") from error
    finally:
        sys.path.remove(folder)

    function = namespace.get(function_name)
    if not callable(function):
        raise MacftError(f"{file} has no function {function_name}.{suggestion(function_name, namespace)}")
    name = f"{path.name}:{function_name}"
    return Scorer(name, UserFunction(name, function))

"""Measures a model for `eval`, `compare`, validation and the report."""

# BEGIN TEMPORARY
from typing import Any

from macft.inference.evaluation.evaluate import evaluate as _evaluate


def evaluate(runner: Any, data: Any, scorer: Any, max_tokens: int, untuned: bool, output: Any) -> Any:
    return _evaluate(runner, data, scorer, max_tokens, untuned, output).as_json()


# END TEMPORARY

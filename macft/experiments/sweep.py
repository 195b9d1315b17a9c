"""One run for each combination of some settings."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from macft.backends.choice import launcher_backend
from macft.checksums import checksum
from macft.errors import MacftError
from macft.experiments.run import train_recipe
from macft.experiments.side_by_side import PAGE, read_run, side_by_side
from macft.files import encoded
from macft.notices import notice, say
from macft.ownership.records import run_record
from macft.recipe import Recipe, flattened
from macft.recipe_files import RecipeLike, load_recipe
from macft.training.setup import Reuse
from macft.training.verdict import Diverged

MOST_RUNS, _LONGEST_NAME = 256, 100
_COSTLY_TO_CHANGE = ("model", "task", "data.", "lora.init", "quantize")


def run_sweep(
    source: RecipeLike | None, tries: Mapping[str, Sequence[Any]], overrides: Mapping[str, Any], overwrite: bool
) -> dict[str, Any]:
    from macft.report.runs_page import page_file, write_runs_page  # Its plotting library is slow to import.

    recipes = _recipes(source, _checked(tries), overrides)
    folder = Path(str(recipes[0].output)).parent
    if run_record(folder):
        raise MacftError(f"{folder} holds a run. A sweep puts its runs under its output, so choose another.")
    page, reuse = page_file(folder / PAGE, overwrite, [], "output"), Reuse()
    page.check()
    for number, recipe in enumerate(recipes, 1):
        say(f"Run {number} of {len(recipes)}: {Path(str(recipe.output)).name}")
        try:
            train_recipe(recipe, overwrite=overwrite, reuse=reuse)
        except Diverged as error:
            notice(str(error))
    runs = [read_run(Path(str(recipe.output))) for recipe in recipes]
    result = side_by_side(runs)
    write_runs_page(page, result, [run.lines for run in runs])
    return result | {"page": str(page.path)}


def _checked(tries: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
    """With the keys first that should change least often."""
    if launcher_backend():
        raise MacftError("A sweep runs on one device. Start it without a launcher.")
    flat = flattened(dict(tries))
    if not flat:
        raise MacftError("Name what to try, such as --try train.learning_rate=1e-4,3e-4.")
    for key, values in flat.items():
        if key in ("output", "push"):
            raise MacftError(f"A sweep cannot try {key}.")
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise MacftError(f"Give a list of the values to try for {key}.")
    if (count := math.prod(map(len, flat.values()))) > MOST_RUNS:
        raise MacftError(f"That is {count:,} combinations, and the limit is {MOST_RUNS}.")
    return {key: list(flat[key]) for key in sorted(flat, key=lambda key: not key.startswith(_COSTLY_TO_CHANGE))}


def _recipes(source: RecipeLike | None, tries: dict[str, list[Any]], overrides: Mapping[str, Any]) -> list[Recipe]:
    """All are checked before any is trained."""
    combinations = [dict(zip(tries, values)) for values in itertools.product(*tries.values())]
    recipes = [load_recipe(source, {**overrides, **changes}) for changes in combinations]
    if recipes[0].push or any(isinstance(own.data.valid, str) and own.data.valid == "none" for own in recipes):
        raise MacftError(
            "A sweep needs validation data to choose by, and does not push. Remove data.valid=none or push."
        )
    named = {str(recipes[0].output) + "/" + _name({key: flattened(own)[key] for key in tries}): own for own in recipes}
    if len(named) < len(recipes):
        raise MacftError("A value is to be tried twice. Give each once.")
    return [recipe.with_changes({"output": output}) for output, recipe in named.items()]


def _name(values: dict[str, Any]) -> str:
    """It depends on nothing else, so a sweep that is given more values keeps the runs that it has."""
    keys = sorted(values, key=lambda key: key.rpartition(".")[2])
    texts = {key: "+".join(map(str, values[key] if isinstance(values[key], list) else [values[key]])) for key in keys}
    whole = "_".join(f"{key.rpartition('.')[2]}-{text}" for key, text in texts.items())
    if re.fullmatch(rf"[a-z0-9_.+-]{{1,{_LONGEST_NAME}}}", whole):
        return whole
    # A path is known by its last part. A Mac's disk ignores letter case.
    short = "_".join(f"{key.rpartition('.')[2]}-{Path(text).name}" for key, text in texts.items())
    plain = re.sub(r"[^\w.+-]+", "-", short, flags=re.ASCII)
    return f"{plain[:_LONGEST_NAME]}-{checksum(encoded(whole))[-6:]}"

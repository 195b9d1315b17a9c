"""A grid search: one run for each combination of some settings, and a comparison of them."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from macft.backends.choice import launcher_backend
from macft.checksums import checksum
from macft.errors import MacftError
from macft.experiments.run import train_recipe
from macft.experiments.side_by_side import COMPARISON_PAGE, read_run, side_by_side
from macft.files import encoded
from macft.notices import notice, say
from macft.ownership.records import run_record
from macft.recipe import Recipe, flattened
from macft.recipe_files import RecipeLike, load_recipe
from macft.recipe_sources import data_sources, described_entry
from macft.report.metric_tables import RunComparison
from macft.tasks.registry import check_recipe
from macft.training.result import Diverged
from macft.training.setup_cache import SetupCache

_MAX_RUNS = 256
_MAX_NAME_LENGTH = 100
_NAME_CHECKSUM_LENGTH = 6
# A change in a key with one of these prefixes means loading the model or tokenizing the data again.
_KEYS_COSTLY_TO_CHANGE = ("model", "teacher", "task", "data.", "lora.init", "quantize")


def run_sweep(
    source: RecipeLike | None,
    tries: Mapping[str, Sequence[object]],
    overrides: Mapping[str, object],
    overwrite: bool,
) -> RunComparison:
    """Trains or resumes a run for each combination of the values in `tries`, and writes a page that compares them."""
    from macft.report.runs_page import page_file, write_runs_page  # Its plotting library is slow to import.

    if launcher_backend():
        raise MacftError("A sweep runs on one device. Start it without a launcher.")
    recipes = _recipes_for_grid(source, _checked_grid(tries), overrides)
    outputs = [Path(str(recipe.output)) for recipe in recipes]
    sweep_folder = outputs[0].parent
    if run_record(sweep_folder):
        raise MacftError(f"{sweep_folder} holds a run. A sweep puts its runs under its output, so choose another.")
    page = page_file(sweep_folder / COMPARISON_PAGE, overwrite, [], "output")
    page.check()

    cache = SetupCache()
    for index, recipe in enumerate(recipes):
        say(f"Run {index + 1} of {len(recipes)}: {outputs[index].name}")
        try:
            train_recipe(recipe, overwrite=overwrite, cache=cache)
        except Diverged as error:
            notice(str(error))
        cache.earlier_runs.append(outputs[index])

    runs = [read_run(output) for output in outputs]
    comparison = side_by_side(runs)
    write_runs_page(page, comparison, [run.lines for run in runs])
    comparison["page"] = str(page.path)
    return comparison


def _checked_grid(tries: Mapping[str, Sequence[object]]) -> dict[str, list[object]]:
    """Returns the values to try by dotted key. The costly keys come first, so that they change least often."""
    grid = flattened(dict(tries))
    if not grid:
        raise MacftError("Name what to try, such as --try train.learning_rate=1e-4,3e-4.")
    for key, values in grid.items():
        if key in ("output", "push"):
            raise MacftError(f"A sweep cannot try {key}.")
        is_list_like = hasattr(values, "__len__") and not isinstance(values, str)
        if not is_list_like or len(values) == 0:
            raise MacftError(f"Give a list of the values to try for {key}.")
    run_count = math.prod(len(values) for values in grid.values())
    if run_count > _MAX_RUNS:
        raise MacftError(f"That is {run_count:,} combinations, and the limit is {_MAX_RUNS}.")

    costly_keys = [key for key in grid if key.startswith(_KEYS_COSTLY_TO_CHANGE)]
    cheap_keys = [key for key in grid if key not in costly_keys]
    return {key: list(grid[key]) for key in costly_keys + cheap_keys}


def _recipes_for_grid(
    source: RecipeLike | None, grid: dict[str, list[object]], overrides: Mapping[str, object]
) -> list[Recipe]:
    """Returns a recipe for each combination, with an output of its own. All are checked before any is trained."""
    recipes = []
    for values in itertools.product(*grid.values()):
        combination = dict(zip(grid, values))
        recipe = load_recipe(source, {**overrides, **combination})
        check_recipe(recipe)
        recipes.append(recipe)
    if recipes[0].push or any(_has_no_validation(recipe) for recipe in recipes):
        raise MacftError(
            "A sweep needs validation data to choose by, and does not push. Remove data.valid=none or push."
        )

    recipe_by_output = {}
    for recipe in recipes:
        settings = flattened(recipe)
        name = _run_name({key: settings[key] for key in grid})
        output = f"{recipes[0].output}/{name}"
        if output in recipe_by_output:
            raise MacftError("A value is to be tried twice. Give each once.")
        recipe_by_output[output] = recipe.with_changes({"output": output})
    return list(recipe_by_output.values())


def _has_no_validation(recipe: Recipe) -> bool:
    # Rows in memory may be a table, which `==` cannot compare with a string.
    return isinstance(recipe.data.valid, str) and recipe.data.valid == "none"


def _run_name(combination: dict[str, object]) -> str:
    """Names a run's folder, as in `learning_rate-0.001_rank-8`.

    The name depends on nothing else, so a sweep that is given more values keeps the runs that it has.
    """
    full_parts = []
    short_parts = []
    for key in sorted(combination, key=_without_section):
        value = combination[key]
        text = "+".join(map(str, value)) if isinstance(value, list) else str(value)
        short_text = Path(text).name
        if isinstance(value, list) and any(source.repeat != 1 for source in data_sources(value)):
            short_text = "+".join(Path(described_entry(entry)).name for entry in value)
        full_parts.append(f"{_without_section(key)}-{text}")
        short_parts.append(f"{_without_section(key)}-{short_text}")

    # Capital letters do not make a name unique, since a Mac's disk ignores letter case.
    full_name = "_".join(full_parts)
    if len(full_name) <= _MAX_NAME_LENGTH and re.fullmatch(r"[a-z0-9_.+-]+", full_name):
        return full_name
    # Otherwise a path is shortened to its last part, and a checksum keeps the name unique.
    short_name = re.sub(r"[^\w.+-]+", "-", "_".join(short_parts), flags=re.ASCII)
    suffix = checksum(encoded(full_name))[-_NAME_CHECKSUM_LENGTH:]
    return f"{short_name[:_MAX_NAME_LENGTH]}-{suffix}"


def _without_section(key: str) -> str:
    return key.rpartition(".")[2]

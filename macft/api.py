"""The Python API."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from macft.adapters.source import Source, open_source
from macft.backends.choice import choose_device
from macft.errors import MacftError, long_names_refused
from macft.experiments.run import train_recipe
from macft.experiments.side_by_side import read_run, runs_among, side_by_side
from macft.experiments.sweep import run_sweep
from macft.inference.comparison import with_the_start
from macft.inference.model import Model
from macft.inference.runner import Runner
from macft.planning.duration import published_rates
from macft.planning.hardware import named_hardware
from macft.planning.rates import measured_rates
from macft.recipe import Machine, flattened
from macft.recipe_files import RecipeLike, load_recipe, source_settings
from macft.report.summaries import plan_summary
from macft.training.preflight import disk_needs
from macft.training.setup import plan_recipe

Overrides = Mapping[str, Any] | None
PathLike = str | os.PathLike[str]


class Result(dict[str, Any]):
    """What the same command prints with `--json`. Its keys are attributes too."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]


@long_names_refused()
def train(
    recipe: RecipeLike, *, overwrite: bool = False, callback: Callable[[dict[str, Any]], object] | None = None,
    overrides: Overrides = None, extend: bool = False,
) -> Result:  # fmt: skip
    """Plans, trains and evaluates, or resumes an unfinished run. `callback` gets each line of metrics.jsonl."""
    return Result(
        train_recipe(load_recipe(recipe, overrides or {}), overwrite=overwrite, extend=extend, callback=callback)
    )


@long_names_refused()
def sweep(
    recipe: RecipeLike, tries: Mapping[str, Sequence[Any]], *, overwrite: bool = False, overrides: Overrides = None
) -> Result:
    """One run for each combination of the values in `tries`, under the recipe's output. Calling it again resumes."""
    return Result(run_sweep(recipe, tries, overrides or {}, overwrite))


@long_names_refused()
def compare(*runs: PathLike | Result) -> Result:
    """Sets several runs side by side, or one beside the model that it began with. It writes no file."""
    if not (paths := runs_among([_path_of(run) for run in runs])):
        raise MacftError("Name the runs to compare.")
    if len(paths) > 1:
        return Result(side_by_side([read_run(Path(path).expanduser()) for path in paths]))
    with closing(Runner(_open(paths[0], None, may_be_untrained=True), Machine(), {})) as runner:
        own = side_by_side([read_run(runner.source.run)]) if runner.source.run else {}
        return Result(own | with_the_start(runner, None, [], 64))


@long_names_refused()
def plan(recipe: RecipeLike, *, hardware: str | None = None, overrides: Overrides = None) -> Result:
    """Whether and how the run fits here, or on the named hardware. It fetches no weights."""
    settings = load_recipe(recipe, overrides or {})
    named = named_hardware(hardware, settings.machine) if hardware else None
    planned, model = plan_recipe(settings, named.device if named else choose_device(settings.machine))
    needs = disk_needs(model, planned, Path(str(settings.output)), is_here=not named)
    rates = published_rates(named) if named else measured_rates(planned, model.files) if planned.fits else None
    return Result(plan_summary(planned, settings, sum(size for _, size, _ in needs), rates))


@long_names_refused()
def load(
    source: PathLike | Result,
    *,
    base: PathLike | None = None,
    machine: dict[str, Any] | None = None,
    data: dict[str, Any] | None = None,
) -> Model:
    """Opens a run folder, a PEFT or mlx-lm adapter, or a plain model. `machine` and `data` are as in a recipe."""
    settings = source_settings(flattened({"machine": machine or {}, "data": data or {}}))
    return Model(Runner(_open(source, base, may_be_untrained=True), *settings))


@long_names_refused()
def export(
    source: PathLike | Result,
    *,
    to: str,
    out: PathLike,
    quantize: int | str | None = None,
    dtype: str = "auto",
    merge_into: str = "auto",
    base: PathLike | None = None,
    overwrite: bool = False,
) -> Result:
    """Converts to `peft`, `mlx-adapter`, `gguf-adapter`, `hf`, `mlx` or `gguf`, and checks what was written."""
    from macft.convert.export import export_source  # The gguf library is slow to import.

    opened, path = _open(source, base), Path(out).expanduser().absolute()
    check = export_source(opened, to, path, quantize=quantize, dtype=dtype, merge_into=merge_into, overwrite=overwrite)
    return Result(out=str(path), check=check)


def _open(source: PathLike | Result, base: PathLike | None, *, may_be_untrained: bool = False) -> Source:
    return open_source(_path_of(source), _path_of(base) if base else None, may_be_untrained=may_be_untrained)


def _path_of(source: PathLike | Result) -> str:
    """The result of `train` or `export` stands for its folder."""
    if isinstance(source, Result) and (path := source.get("output") or source.get("out") or source.get("best")):
        return str(path)
    if not isinstance(source, str | os.PathLike):
        raise MacftError(f"Expected a folder, a Hub id or the result of train, and got a {type(source).__name__}.")
    return os.fspath(source)

"""The Python API. Each function does what the command of the same name does.

Anything that the caller can fix raises `MacftError`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from macft.adapters.source import Source, open_source
from macft.backends.choice import choose_device
from macft.convert.export import export_source
from macft.convert.request import ExportOptions
from macft.errors import MacftError, long_names_refused
from macft.experiments.on_same_data import compare_on_data
from macft.experiments.run import train_recipe
from macft.experiments.side_by_side import SCORED_MAX_TOKENS, SHOWN_MAX_TOKENS, read_run, runs_among, side_by_side
from macft.experiments.sweep import run_sweep
from macft.inference.evaluation.compare import compare_with_untuned
from macft.inference.model import Model
from macft.inference.questions.settings import QuestionSettings
from macft.inference.questions.writing import write_questions
from macft.inference.session import InferenceSession
from macft.json_types import JsonObject
from macft.models.base import BaseModel
from macft.planning.duration import Rates, published_rates
from macft.planning.hardware import named_hardware
from macft.planning.planner import Plan
from macft.planning.rates import measured_rates
from macft.recipe import flattened
from macft.recipe_files import RecipeLike, load_recipe, source_settings
from macft.report.notebook import result_html
from macft.report.summaries import plan_summary, with_replay, with_teacher
from macft.tasks.scoring.scorers import open_scorer
from macft.tasks.scoring.user_functions import ScorerFunction
from macft.training.preflight import disk_needs, teacher_disk_needs
from macft.training.recipe_plan import plan_recipe

Overrides = Mapping[str, object] | None
PathLike = str | os.PathLike[str]


class Result(JsonObject):
    """A dict of what the same command prints with `--json`. Its keys are attributes too, as in `result.metrics`."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def _repr_html_(self) -> str:
        """Shows it as a table in a notebook."""
        return result_html(self)


@long_names_refused()
def train(
    recipe: RecipeLike,
    *,
    overwrite: bool = False,
    callback: Callable[[JsonObject], object] | None = None,
    overrides: Overrides = None,
    extend: bool = False,
) -> Result:
    """Plans, trains and evaluates a run. If the recipe's `output` holds an unfinished run, it resumes that one.

    Args:
        recipe: The path of a recipe file, the name of a shipped recipe, a dict or a `Recipe`.
        overwrite: Whether to train from the start, and replace the run in `output`.
        callback: A function that is called with each line of metrics.jsonl as a dict, as the line is written.
        overrides: Changes to the recipe by dotted key, such as `{"lora.rank": 8}`.
        extend: Whether to carry a finished run on, to the recipe's greater number of steps or epochs.

    Returns:
        The run's folder as `output`, and its `metrics`, `steps`, `best_step`, `verdict` and `warnings`. It can be
        given to `load`, `export` and `compare` in place of the folder.
    """
    loaded_recipe = load_recipe(recipe, overrides or {})
    return Result(train_recipe(loaded_recipe, overwrite=overwrite, extend=extend, callback=callback))


@long_names_refused()
def sweep(
    recipe: RecipeLike, tries: Mapping[str, Sequence[object]], *, overwrite: bool = False, overrides: Overrides = None
) -> Result:
    """Trains one run for each combination of settings, in folders under the recipe's `output`. A second call resumes.

    Args:
        recipe: A recipe, as for `train`. It must have validation data, by which the runs are ranked.
        tries: The values to try for each dotted key, such as `{"lora.rank": [4, 16]}`.
        overwrite: Whether to train every run from the start.
        overrides: Changes to the recipe that all the runs share.

    Returns:
        What `compare` returns for these runs, and the path of an HTML `page` that compares them. It can be given to
        `load` and `export`, where it stands for the best run.
    """
    return Result(run_sweep(recipe, tries, overrides or {}, overwrite))


@long_names_refused()
def compare(
    *runs: PathLike | Result,
    data: object = None,
    score: str | ScorerFunction | None = None,
    max_tokens: int | None = None,
    overrides: Overrides = None,
) -> Result:
    """Compares several runs with each other, or one with the model that it started from. It writes no file.

    Args:
        *runs: Run folders, or results of `train`. The folder of a sweep stands for all its runs.
        data: Rows to score each run on: a file, a Hub id, rows or a table. By default, their validation rows count.
        score: With `data` and several runs, a scorer by which to compare the answers that they generate.
        max_tokens: The most tokens in an answer. The default is 256 for `score`, and 64 for one run's samples.
        overrides: `machine.*` settings for running the models, and `data.*` settings for reading `data`.

    Returns:
        `runs`, with each one's metrics and the settings in which they differ, the folder of the `best`, the metric
        that it is `best_by`, and `warnings`. For a single run, the model is loaded, and there are also the scores of
        the `base` and the `tuned` model, sample `answers` from both, and the `drift` of some words' embeddings.
        For several runs with `data`, there are the number of `rows`, and paired `tests` of the others against the best.
    """
    paths = runs_among([_path_of(run) for run in runs])
    if not paths:
        raise MacftError("Name the runs to compare.")
    if score is not None and (data is None or len(paths) == 1):
        raise MacftError("score needs several runs, and data. For one run, use evaluate on the loaded model.")
    machine, data_settings = source_settings(flattened(dict(overrides or {})))
    if len(paths) > 1:
        stored_runs = [read_run(Path(path).expanduser()) for path in paths]
        if data is None:
            return Result(side_by_side(stored_runs))
        scorer = None if score is None else open_scorer(score)
        max_tokens = max_tokens or SCORED_MAX_TOKENS
        return Result(compare_on_data(stored_runs, data, scorer, max_tokens, machine, data_settings))

    source = _open_source(paths[0], None, may_be_untrained=True)
    result = Result()
    if source.run:
        result |= side_by_side([read_run(source.run)])
    with closing(InferenceSession(source, machine, data_settings)) as session:
        result |= compare_with_untuned(session, data, [], max_tokens or SHOWN_MAX_TOKENS)
    return result


@long_names_refused()
def plan(recipe: RecipeLike, *, hardware: str | None = None, overrides: Overrides = None) -> Result:
    """Estimates a run's memory, disk space and time, and chooses its `machine` settings. It downloads no weights.

    Args:
        recipe: A recipe, as for `train`.
        hardware: Another machine to plan for, such as `"m1-8gb"`. The default is this one.
        overrides: Changes to the recipe by dotted key.

    Returns:
        Whether the run `fits`, its `peak_bytes` beside the device's `budget_bytes`, the chosen `machine` settings,
        `disk_bytes`, and `seconds` where they can be estimated. If it does not fit, `changes_that_fit` lists ways out.
        For distillation these cover the teacher too, whose own figures are under `teacher`.
    """
    loaded_recipe = load_recipe(recipe, overrides or {})
    other_hardware = None
    if hardware:
        other_hardware = named_hardware(hardware, loaded_recipe.machine)
        device = other_hardware.device
    else:
        device = choose_device(loaded_recipe.machine)
    run_plan, model, teacher_plan, replay_plan = plan_recipe(loaded_recipe, device)
    output = Path(str(loaded_recipe.output))

    def rates_for(plan: Plan, model: BaseModel) -> Rates | None:
        if other_hardware:
            return published_rates(other_hardware)
        return measured_rates(plan, model.files) if plan.fits else None

    needs = disk_needs(model, run_plan, output, is_here=not other_hardware)
    summary = plan_summary(run_plan, loaded_recipe, sum(need.size for need in needs), rates_for(run_plan, model))
    if teacher_plan:
        needs = teacher_disk_needs(teacher_plan, output, is_here=not other_hardware)
        rates = rates_for(teacher_plan.plan, teacher_plan.teacher.model)
        summary = with_teacher(summary, teacher_plan, sum(need.size for need in needs), rates)
    if replay_plan:
        summary = with_replay(summary, replay_plan, rates_for(replay_plan.plan, model))
    return Result(summary)


@long_names_refused()
def load(
    source: PathLike | Result,
    *,
    base: PathLike | None = None,
    machine: JsonObject | None = None,
    data: JsonObject | None = None,
) -> Model:
    """Opens a model to generate, classify, embed or evaluate with.

    Args:
        source: The folder or Hub id of a run, a PEFT or mlx-lm adapter, or a plain model. The result of `train`,
            `sweep` or `export` stands for its folder.
        base: An adapter's base model, if it is no longer where the adapter says.
        machine: Settings as in a recipe's `machine` section, such as `{"device": "cpu"}`.
        data: Those settings of a recipe's `data` section that say how to read rows, such as `{"text_column": "body"}`.

    Returns:
        A `Model`. Its weights are loaded on first use, and freed by `close()` or at the end of a `with` block.
    """
    overrides = flattened({"machine": machine or {}, "data": data or {}})
    machine_settings, data_settings = source_settings(overrides)
    opened_source = _open_source(source, base, may_be_untrained=True)
    return Model(InferenceSession(opened_source, machine_settings, data_settings), result_type=Result)


@long_names_refused()
def export(
    source: PathLike | Result,
    *,
    to: str,
    out: PathLike,
    quantize: int | str | None = None,
    dtype: str = "auto",
    merge_into: str = "auto",
    data: object = None,
    min_kept: float | None = None,
    separate_adapter: bool = False,
    base: PathLike | None = None,
    overwrite: bool = False,
    overrides: Overrides = None,
) -> Result:
    """Writes a run, an adapter or a model in another format, and checks it. If the check fails, nothing is kept.

    Args:
        source: What to export, as for `load`.
        to: `"peft"`, `"mlx-adapter"` or `"gguf-adapter"` for the adapter alone, or `"hf"`, `"mlx"` or `"gguf"` for a
            model with the adapter merged in.
        out: The folder to write. For the GGUF formats it may also be a `.gguf` file.
        quantize: The bits of the weights: 2, 3, 4, 5, 6 or 8 for `mlx`, and 4 or 8 for `gguf`. The rounding is
            calibrated on the run's training rows and on general text. By default nothing is quantized.
        dtype: `"float32"`, `"float16"` or `"bfloat16"`, for `hf` and `mlx`. The default is the base's float type, or
            float32 for a tuned model below 500 million parameters. The other formats ignore it.
        merge_into: For a run that trained on quantized weights, the base to merge into: the `"dequantized"` weights
            that it trained on, or the `"original"` ones. By default, macft chooses the one that keeps more.
        data: Rows to calibrate a quantized export on, in place of the run's own: a file, a Hub id, rows or a table.
        min_kept: The share of the tuning that a quantized export must keep, from 0 to 1. The default is 0.8.
        separate_adapter: For `gguf` at 4 bits, whether to write the base and the adapter as two files, for llama.cpp.
        base: An adapter's base model, if it is no longer where the adapter says.
        overwrite: Whether to replace an earlier export at `out`. No other file is ever replaced.
        overrides: `machine.*` settings for running the model, and `data.*` settings for reading `data`, by dotted key.

    Returns:
        The absolute path as `out`, and the `check`. That dict has the share of the tuning that was kept
        (`tuning_survived`), a quantized export's `metrics` and `kl_divergence`, and what was `not_checked`.
    """
    machine, data_settings = source_settings(flattened(dict(overrides or {})))
    opened_source = _open_source(source, base)
    options = ExportOptions(
        out=Path(out).expanduser().absolute(),
        quantize=str(quantize or "none").lower(),
        dtype=dtype.lower(),
        merge_into=merge_into.lower(),
        overwrite=overwrite,
        separate_adapter=separate_adapter,
        min_kept=min_kept,
        data=data,
        data_settings=data_settings,
        machine=machine,
    )
    check = export_source(opened_source, to, options)
    return Result(out=str(options.out), check=check)


@long_names_refused()
def questions(
    documents: PathLike | Sequence[PathLike],
    *,
    model: PathLike | Result,
    out: PathLike,
    per_passage: int | None = None,
    passage_tokens: int = QuestionSettings.passage_tokens,
    instructions: str = "",
    max_tokens: int | None = None,
    temperature: float = QuestionSettings.temperature,
    seed: int = QuestionSettings.seed,
    base: PathLike | None = None,
    overwrite: bool = False,
    overrides: Overrides = None,
) -> Result:
    """Has a model write questions and answers about documents, as chats to train on. A second call resumes.

    Args:
        documents: A folder of Markdown, text, HTML, PDF or Word files, a file, a pattern, or a list of these.
        model: The model that writes, as for `load`.
        out: The .jsonl file to write.
        per_passage: How many questions to write for each passage. The default is two for each of its sentences.
        passage_tokens: The most tokens in a passage.
        instructions: More instructions for the model, such as who is asking.
        max_tokens: The most tokens in a reply. The default is 128, or 2,048 for a model that reasons.
        temperature: The sampling temperature.
        seed: The random seed. Another gives other questions.
        base: An adapter's base model, if it is no longer where the adapter says.
        overwrite: Whether to start again, and replace the questions at `out`. No other file is ever replaced.
        overrides: `machine.*` settings for running the model, and `data.*` settings such as `data.encoding`.

    Returns:
        The absolute path as `out`, how many `rows` it has, how many questions were `dropped`, the same as
        `dropped_by_reason`, and the numbers of `documents` and `passages`.
    """
    settings = QuestionSettings(per_passage, passage_tokens, max_tokens, temperature, seed, instructions)
    names = list(documents) if isinstance(documents, list | tuple) else [documents]
    paths = [os.fspath(name) for name in names if isinstance(name, str | os.PathLike)]
    if len(paths) < len(names):
        raise MacftError("documents should be the path of a folder or a file, or a list of paths.")
    machine, data_settings = source_settings(flattened(dict(overrides or {})))
    with closing(InferenceSession(_open_source(model, base), machine, data_settings)) as session:
        return Result(write_questions(session, paths, Path(out).expanduser(), settings, overwrite=overwrite))


def _open_source(source: PathLike | Result, base: PathLike | None, *, may_be_untrained: bool = False) -> Source:
    source_name = _path_of(source)
    base_name = _path_of(base) if base else None
    return open_source(source_name, base_name, may_be_untrained=may_be_untrained)


def _path_of(source: PathLike | Result) -> str:
    """Returns a folder or a Hub id as a string. The result of `train`, `export` or `sweep` stands for its folder."""
    if isinstance(source, Result):
        for key in ("output", "out", "best"):
            if source.get(key):
                return str(source[key])
    if not isinstance(source, str | os.PathLike):
        raise MacftError(f"Expected a folder, a Hub id or the result of train, and got a {type(source).__name__}.")
    return os.fspath(source)

"""The commands that take a recipe: `train`, `sweep`, `plan` and `data`."""

from typing import Annotated

import typer

from macft.cli.common import (
    JsonFlag,
    OverwriteFlag,
    RecipeArguments,
    command_result,
    recipe_from_arguments,
    split_recipe_arguments,
)
from macft.cli.process import take_shortcuts
from macft.errors import MacftError


def train(
    arguments: RecipeArguments = None,
    overwrite: OverwriteFlag = False,
    extend: Annotated[
        bool,
        typer.Option("--extend", help="Continue a finished run for more epochs or steps."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Fine-tune a model and evaluate it. The same command resumes an unfinished run.

    \b
    macft train quickstart
    macft train llama2-classify data.train=reviews.csv lora.rank=8
    macft train quickstart train.epochs=6 --extend
    """
    with command_result(as_json) as result:
        # A mistake in the recipe is reported before the slow imports.
        recipe = recipe_from_arguments(arguments)
        take_shortcuts(recipe.machine, [recipe.train.score, *recipe.reward])
        from macft import api
        from macft.backends.choice import is_first_rank
        from macft.cli import printing
        from macft.training.result import Diverged

        try:
            train_result = api.train(recipe, overwrite=overwrite, extend=extend)
        except Diverged as error:
            result.update(error.result)
            raise
        if is_first_rank():
            result.update(train_result)
            printing.print_finished_run(train_result)


def sweep(
    arguments: RecipeArguments = None,
    tries: Annotated[
        list[str] | None,
        typer.Option("--try", metavar="KEY=A,B", help="A recipe key and the values to try. May be repeated."),
    ] = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a grid search over settings, and compare the runs. The same command resumes it.

    \b
    macft sweep quickstart output=runs/rates --try train.learning_rate=1e-4,1e-3 --try lora.rank=4,16
    """
    with command_result(as_json) as result:
        from macft.recipe_files import parse_overrides, parse_tries

        recipe_name, override_arguments = split_recipe_arguments(arguments)
        grid = parse_tries(tries or [])
        overrides = parse_overrides(override_arguments)
        from macft.cli import printing
        from macft.experiments.sweep import run_sweep

        comparison = run_sweep(recipe_name, grid, overrides, overwrite)
        result.update(comparison)
        if not as_json:
            printing.print_run_comparison(comparison)
        has_validated_run = any(run["status"] == "finished" and run["intervals"] for run in comparison["runs"])
        if not has_validated_run:
            raise MacftError("No run can be called the best: each has diverged, or has no validation rows.")


def plan(
    arguments: RecipeArguments = None,
    hardware: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Plan for another machine, such as m4-pro-24gb or t4."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Estimate a run's memory, disk space and time, without downloading the weights.

    \b
    macft plan llama2-chat data.train=chats.jsonl --hardware m2-16gb
    """
    with command_result(as_json) as result:
        recipe = recipe_from_arguments(arguments)
        take_shortcuts(None if hardware else recipe.machine)
        from macft import api
        from macft.backends.host_memory import fewer_collections
        from macft.cli import printing
        from macft.planning.advice import advice_sentence

        with fewer_collections():
            result.update(api.plan(recipe, hardware=hardware))
        if not as_json:
            printing.print_plan(result)
        if not result["fits"]:
            raise MacftError(f"This does not fit. {advice_sentence(result['changes_that_fit'])}")


def data(
    arguments: RecipeArguments = None,
    show: Annotated[
        int,
        typer.Option(metavar="N", min=0, help="The number of examples to show."),
    ] = 3,
    as_json: JsonFlag = False,
) -> None:
    """Preview the tokenized training data. Only the tokenizer is downloaded.

    \b
    macft data model=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl --show 5
    """
    with command_result(as_json) as result:
        recipe = recipe_from_arguments(arguments)
        take_shortcuts(machine=None)
        from macft.cli import printing
        from macft.report.summaries import data_summary
        from macft.training.setup import data_order, open_data

        model, _, dataset = open_data(recipe)
        summary = data_summary(dataset, data_order(recipe, model, dataset), show)
        result.update(summary)
        if not as_json:
            printing.print_data_summary(summary, model.tokenizer)

"""The commands that take a recipe."""

from typing import Annotated

import typer

from macft.cli.common import Json, Overwrite, RecipeWords, outcome, recipe_and_changes, recipe_from
from macft.errors import MacftError


def train(
    words: RecipeWords = None,
    overwrite: Overwrite = False,
    extend: Annotated[bool, typer.Option("--extend", help="Carry a finished run on to more epochs or steps.")] = False,
    as_json: Json = False,
) -> None:
    """Plan, train and evaluate. The same command resumes an unfinished run.

    \b
    macft train quickstart
    macft train llama2-classify data.train=reviews.csv lora.rank=8
    macft train quickstart train.epochs=6 --extend
    """
    with outcome(as_json) as result:
        recipe = recipe_from(words)
        from macft import api
        from macft.backends.choice import is_first_rank
        from macft.cli import printing
        from macft.training.verdict import Diverged

        try:
            trained = api.train(recipe, overwrite=overwrite, extend=extend)
        except Diverged as error:
            result |= error.result
            raise
        if is_first_rank():
            result |= trained
            printing.finished_run(trained)


def sweep(
    words: RecipeWords = None,
    tries: Annotated[
        list[str] | None, typer.Option("--try", metavar="KEY=A,B", help="A recipe key and its values. May be repeated.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train one run for each combination of settings, and compare them. The same command resumes.

    \b
    macft sweep quickstart output=runs/rates --try train.learning_rate=1e-4,1e-3 --try lora.rank=4,16
    """
    with outcome(as_json) as result:
        from macft.recipe_files import parse_overrides, parse_tries

        name, changes = recipe_and_changes(words)
        given = parse_tries(tries or []), parse_overrides(changes)
        from macft.cli import printing
        from macft.experiments.sweep import run_sweep

        result |= run_sweep(name, *given, overwrite)
        if not as_json:
            printing.runs(result)
        if not any(run["status"] == "finished" and run["intervals"] for run in result["runs"]):
            raise MacftError("No run can be called the best: each has diverged, or has no validation rows.")


def plan(
    words: RecipeWords = None,
    hardware: Annotated[
        str | None, typer.Option(metavar="NAME", help="Plan for another machine, such as m4-pro-24gb or t4.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say whether and how a run fits, without fetching weights.

    \b
    macft plan llama2-chat data.train=chats.jsonl --hardware m2-16gb
    """
    with outcome(as_json) as result:
        recipe = recipe_from(words)
        from macft import api
        from macft.cli import printing
        from macft.planning.advice import way_out

        result |= api.plan(recipe, hardware=hardware)
        if not as_json:
            printing.plan(result)
        if not result["fits"]:
            raise MacftError(f"This does not fit. {way_out(result['changes_that_fit'])}")


def data(
    words: RecipeWords = None,
    show: Annotated[int, typer.Option(metavar="N", min=0, help="How many examples to show.")] = 3,
    as_json: Json = False,
) -> None:
    """Show what would be trained on. It needs the tokenizer only.

    \b
    macft data model=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl --show 5
    """
    with outcome(as_json) as result:
        recipe = recipe_from(words)
        from macft.cli import printing
        from macft.report.summaries import data_summary
        from macft.training.setup import open_data

        model, _, dataset = open_data(recipe)
        result |= data_summary(dataset, show)
        if not as_json:
            printing.data(result, model.tokenizer)

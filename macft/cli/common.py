"""What every command shares: its arguments, its exit status, and its way of printing."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

from macft.cli.signals import ending_on_signals
from macft.errors import MacftError, about_file
from macft.notices import printable

if TYPE_CHECKING:
    from macft.inference.runner import Runner
    from macft.recipe import Recipe

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is there.")]
Base = Annotated[str | None, typer.Option(metavar="MODEL", help="The adapter's base model, if it has moved.")]
Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A run folder, a PEFT or mlx-lm adapter, or a plain model.")
]
RecipeWords = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RECIPE] [key=value]...", help="A YAML file or a shipped recipe, and changes to it."),
]
Settings = Annotated[
    list[str] | None, typer.Argument(metavar="[machine.key=value]...", help="How to run, as in a recipe.")
]
MaxTokens = Annotated[int, typer.Option(min=1, metavar="N", help="The most tokens in an answer.")]
SETTING = re.compile(r"(machine|data)\.[\w.]+=")


@contextmanager
def outcome(as_json: bool) -> Iterator[dict[str, Any]]:
    """Runs a command's body, which fills in what `--json` prints."""
    result: dict[str, Any] = {}
    status = 0
    try:
        with ending_on_signals(), redirect_stdout(sys.stderr) if as_json else nullcontext():
            yield result
    except BrokenPipeError:
        raise
    except (MacftError, OSError) as error:
        message = printable(str(error) if isinstance(error, MacftError) else about_file(error))
        print(f"Error: {message}", file=sys.stderr)
        result["error"], status = message, 2
    if as_json and result:
        from macft.files import json_safe

        print(json.dumps(json_safe(result)))
    if status:
        raise typer.Exit(status)


def recipe_from(words: list[str] | None) -> "Recipe":
    from macft.recipe_files import load_recipe

    return load_recipe(*recipe_and_changes(words))


def recipe_and_changes(words: list[str] | None) -> tuple[str | None, list[str]]:
    if not words:
        raise MacftError("Name a recipe, or give model=NAME data.train=FILE. `macft recipes` lists the shipped ones.")
    has_file = "=" not in words[0] or (
        words[0].lower().endswith((".yaml", ".yml")) and not re.match(r"[\w.]+=", words[0])
    )
    return (words[0], words[1:]) if has_file else (None, words)


def runner_for(source: str, base: str | None, settings: list[str] | None, *, only_measures: bool = False) -> "Runner":
    from macft.adapters.source import open_source
    from macft.inference.runner import Runner
    from macft.recipe_files import parse_overrides, source_settings

    machine, data = source_settings(parse_overrides(settings or []))
    return Runner(open_source(source, base, may_be_untrained=only_measures), machine, data)

"""What the commands share: their common arguments, their exit status, and the output of `--json`."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from macft.cli.process import take_shortcuts
from macft.cli.signals import exit_on_signals
from macft.errors import MacftError, describe_os_error
from macft.json_types import JsonObject
from macft.notices import printable

if TYPE_CHECKING:
    from macft.inference.session import InferenceSession
    from macft.recipe import Machine, Recipe

_USER_ERROR_STATUS = 2

JsonFlag = Annotated[
    bool,
    typer.Option("--json", help="Print the result as one JSON object on standard output."),
]
OverwriteFlag = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace the output if it already exists."),
]
BaseOption = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="The adapter's base model, if it has moved."),
]
MaxTokensOption = Annotated[
    int,
    typer.Option(min=1, metavar="N", help="The maximum number of tokens to generate."),
]
SchemaOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A JSON Schema. Every answer is JSON that fits it."),
]
SourceArgument = Annotated[
    str,
    typer.Argument(metavar="SOURCE", help="A run folder, a PEFT or mlx-lm adapter, or a model."),
]
RecipeArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RECIPE] [key=value]...", help="A YAML file or a built-in recipe, and overrides for it."),
]
SettingArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[machine.key=value]...", help="Hardware settings, as in a recipe."),
]


@contextmanager
def command_result(as_json: bool) -> Iterator[JsonObject]:
    """Wraps a command's body, which fills the yielded dict with what `--json` prints.

    An error that the user can fix is printed without a traceback, and gives exit status 2. With `--json`, all other
    output goes to standard error.
    """
    result: JsonObject = {}
    has_failed = False
    try:
        with exit_on_signals(), ExitStack() as stack:
            if as_json:
                stack.enter_context(redirect_stdout(sys.stderr))
            yield result
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. typer ends quietly on that.
        raise
    except (MacftError, OSError) as error:
        message = str(error) if isinstance(error, MacftError) else describe_os_error(error)
        message = printable(message)
        print(f"Error: {message}", file=sys.stderr)
        result["error"] = message
        has_failed = True

    if as_json and result:
        from macft.files import json_safe

        print(json.dumps(json_safe(result)))
    if has_failed:
        raise typer.Exit(_USER_ERROR_STATUS)


def recipe_from_arguments(arguments: list[str] | None) -> "Recipe":
    """Loads the recipe that `[RECIPE] [key=value]...` describes."""
    from macft.recipe_files import load_recipe

    name, overrides = split_recipe_arguments(arguments)
    return load_recipe(name, overrides)


def split_recipe_arguments(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    """Returns the recipe's name or path, if there is one, and the `key=value` overrides."""
    if not arguments:
        raise MacftError("Name a recipe, or give model=NAME data.train=FILE. `macft recipes` lists the built-in ones.")
    first = arguments[0]
    # A recipe's path may have "=" in it too.
    is_yaml_path = first.lower().endswith((".yaml", ".yml")) and not re.match(r"[\w.]+=", first)
    if "=" not in first or is_yaml_path:
        return first, arguments[1:]
    return None, arguments


def split_off_settings(arguments: list[str] | None) -> tuple[list[str], list[str]]:
    """Returns the other arguments, and then those that set a `machine.*` or `data.*` key."""
    others = []
    settings = []
    for argument in arguments or []:
        if re.match(r"(machine|data)\.[\w.]+=", argument):
            settings.append(argument)
        else:
            others.append(argument)
    return others, settings


def parse_settings(settings: list[str] | None) -> tuple["Machine", JsonObject]:
    """Returns the `machine.*` and the `data.*` settings of a command that has no recipe."""
    from macft.recipe_files import parse_overrides, source_settings

    return source_settings(parse_overrides(settings or []))


def open_session(
    source: str, base: str | None, settings: list[str] | None, *, only_measures: bool = False, score: str | None = None
) -> "InferenceSession":
    """Opens a SOURCE argument. A command that `only_measures` also accepts a run that has not trained yet.

    `score` is the scorer that the command will run, if any.
    """
    from macft.adapters.source import open_source
    from macft.backends.host_memory import fewer_collections
    from macft.inference.session import InferenceSession

    machine, data_settings = parse_settings(settings)
    with fewer_collections():
        take_shortcuts(machine, [score])
        return InferenceSession(open_source(source, base, may_be_untrained=only_measures), machine, data_settings)

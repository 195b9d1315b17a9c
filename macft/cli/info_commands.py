"""The commands that describe the install: `doctor`, `recipes` and `schema`."""

import filecmp
import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from macft.cli.common import JsonFlag, OverwriteFlag, SettingArguments, command_result, parse_settings


def doctor(
    settings: SettingArguments = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Test each fast path against its reference implementation."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show which backend and device would be used, and any problems with the install."""
    with command_result(as_json) as result:
        from macft.backends.self_check.runner import refuse_if_fatal
        from macft.cli import printing
        from macft.report.doctor import diagnose, self_check

        machine, _ = parse_settings(settings)
        diagnosis = diagnose(machine)
        result.update(diagnosis)
        if not as_json:
            printing.print_diagnosis(diagnosis)
        if check:
            device, outcomes = self_check(machine)
            result["checks"] = [asdict(outcome) for outcome in outcomes]
            if not as_json:
                printing.print_self_checks(result["checks"])
            refuse_if_fatal(device, outcomes)


def recipes(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="A recipe to print or copy."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Copy the recipe to this file, with its sample data if it has any."),
    ] = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """List the built-in recipes, or copy one to edit.

    \b
    macft recipes llama2-classify --out my-run.yaml
    """
    with command_result(as_json) as result:
        from macft.cli import printing
        from macft.recipe_files import find_recipe, shipped_recipes

        if name is None:
            descriptions = {key: _description(path) for key, path in shipped_recipes().items()}
            result["recipes"] = descriptions
            printing.print_table(descriptions.items())
            return

        path = find_recipe(Path(name))
        result["recipe"] = path.read_text("utf-8")
        if out is None:
            print(result["recipe"], end="")
            return
        if out.is_dir():
            out = out / path.name
        copies = _copy_recipe(path, out, overwrite)
        print(f"Wrote {' and '.join(map(str, copies))}. Edit it, then run: macft train {out}")


def _description(recipe_path: Path) -> str:
    """Returns the comment on a recipe's first line."""
    first_line, _, _ = recipe_path.read_text("utf-8").partition("\n")
    return first_line.lstrip("# ")


def _copy_recipe(recipe_path: Path, out: Path, overwrite: bool) -> list[Path]:
    """Copies a recipe and the data files beside it, and returns the copies. Nothing is written if any is refused.

    A data file's pictures lie in a folder of the file's own name. They are copied too, and not returned.
    """
    from macft.ownership.outputs import FileType, OutputFile, refuse_clashes
    from macft.recipe_files import read_settings

    original_by_copy = {out: recipe_path}
    picture_by_copy = {}
    for key, value in read_settings(recipe_path).items():
        if key in ("data.train", "data.valid"):
            data_file = recipe_path.parent / str(value)
            if data_file.is_file():
                original_by_copy[out.parent / str(value)] = data_file
                for picture in sorted(data_file.with_suffix("").glob("*.png")):
                    picture_by_copy[out.parent / picture.relative_to(recipe_path.parent)] = picture
    named_copies = list(original_by_copy)
    original_by_copy |= picture_by_copy

    yaml = FileType("a YAML file", (".yaml", ".yml"))
    originals = tuple(original_by_copy.values())
    outputs = []
    for copy, original in original_by_copy.items():
        is_there_already = copy.is_file() and filecmp.cmp(copy, original, shallow=False)
        if is_there_already:
            continue
        if copy != out:
            # --overwrite applies to the file that the user named, and not to its data.
            refuse_clashes(copy.parent, [copy.name], set())
        output = OutputFile(copy, yaml, overwrite, originals)
        output.check()
        outputs.append(output)

    for output in outputs:
        with output.staged() as draft:
            shutil.copyfile(original_by_copy[output.path], draft)
    return named_copies


def schema(as_json: JsonFlag = False) -> None:
    """Print the JSON Schema of a recipe, for completion in editors.

    \b
    macft schema > recipe.schema.json
    """
    from macft.recipe import Recipe

    print(json.dumps(Recipe.model_json_schema(), indent=2))

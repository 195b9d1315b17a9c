"""The commands for finding one's way."""

import json
import shutil
from pathlib import Path
from typing import Annotated

import typer

from macft.cli.common import Json, Overwrite, Settings, outcome
from macft.errors import MacftError


def doctor(settings: Settings = None, as_json: Json = False) -> None:
    """Say which backend and device would be used and why, and what is wrong with the install."""
    with outcome(as_json) as result:
        from macft.cli import printing
        from macft.recipe_files import parse_overrides, source_settings
        from macft.report.doctor import diagnose

        result |= diagnose(source_settings(parse_overrides(settings or []))[0])
        if not as_json:
            printing.diagnosis(result)


def recipes(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A recipe to print or copy.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Copy it here, with its data if it has any.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """List the shipped recipes, or copy one to edit.

    \b
    macft recipes llama2-classify --out my-run.yaml
    """
    with outcome(as_json) as result:
        from macft.cli import printing
        from macft.files import staged
        from macft.recipe_files import find_recipe, read_settings, shipped_recipes

        if name is None:
            result["recipes"] = {
                key: path.read_text("utf-8").partition("\n")[0].lstrip("# ") for key, path in shipped_recipes().items()
            }
            printing.table(result["recipes"].items())
            return
        path = find_recipe(Path(name))
        result["recipe"] = path.read_text("utf-8")
        if out is None:
            print(result["recipe"], end="")
            return
        out = out / path.name if out.is_dir() else out
        data = [Path(str(value)) for key, value in read_settings(path).items() if key in ("data.train", "data.valid")]
        copies = {out: path} | {
            out.parent / file: path.parent / file for file in data if (path.parent / file).is_file()
        }
        for target, original in copies.items():
            if target.exists() and not overwrite and target.read_bytes() != original.read_bytes():
                raise MacftError(f"{target} exists. Choose another name, or add --overwrite.")
        for target, original in copies.items():
            with staged(target) as draft:
                shutil.copyfile(original, draft)
        print(f"Wrote {' and '.join(map(str, copies))}. Edit it, then run: macft train {out}")


def schema(as_json: Json = False) -> None:
    """Print the recipe's JSON Schema, for editors.

    \b
    macft schema > recipe.schema.json
    """
    from macft.recipe import Recipe

    print(json.dumps(Recipe.model_json_schema(), indent=2))

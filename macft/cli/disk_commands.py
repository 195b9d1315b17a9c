"""The commands that look after the disk: `runs` and `clean`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from macft.cli.common import JsonFlag, command_result
from macft.errors import MacftError

if TYPE_CHECKING:
    from macft.experiments.inventory import ListedRun
    from macft.runs.cleaning import Freeable


def runs(
    folder: Annotated[
        Path,
        typer.Argument(metavar="[FOLDER]", help="The folder that holds the runs."),
    ] = Path("runs"),
    as_json: JsonFlag = False,
) -> None:
    """List runs, with their state, main measure and size."""
    with command_result(as_json) as result:
        from macft.cli import printing
        from macft.experiments.inventory import list_runs

        listed = list_runs(folder.expanduser())
        result["runs"] = listed
        if listed:
            header = ["Run", "State", "Step", "Task", "Model", "Validation", "Size", "Started"]
            printing.print_table(map(_cells, listed), header)
        else:
            print(f"There are no runs in {folder}.")


def _cells(run: "ListedRun") -> list[str]:
    from macft.files import readable

    validation = ""
    if run["value"] is not None:
        validation = f"{run['measure']} {run['value']:.4g}"
    progress = f"{run['step']:,}/{run['steps']:,}"
    model = Path(run["model"]).name
    size = readable(run["bytes"])
    return [run["output"], run["status"], progress, run["task"], model, validation, size, run["started_on"]]


def clean(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RUN]...", help="Runs, or folders that hold runs. With none, macft's cache."),
    ] = None,
    yes: Annotated[
        bool,
        typer.Option("--yes", help="Free the space. Without this, nothing is changed."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the disk space that can be freed, in finished runs or in the cache.

    \b
    macft clean runs/quickstart
    macft clean runs --yes
    """
    with command_result(as_json) as result:
        from macft.cli import printing
        from macft.files import readable
        from macft.runs.cleaning import freeable_in_cache

        items = _freeable_in_runs(folders) if folders else freeable_in_cache()
        total = sum(item.size for item in items)
        result["bytes"] = total
        result["items"] = [{"path": str(item.path), "what": item.description, "bytes": item.size} for item in items]
        result["freed"] = False
        if not items:
            print("There is nothing to free.")
            return

        rows = [[item.path, item.description, readable(item.size), item.cost] for item in items]
        printing.print_table(rows, ["In", "What", "Size", "Without it"])
        if not yes:
            print(f"Add --yes to free {readable(total)}.")
            return
        for item in items:
            item.free()
        result["freed"] = True
        print(f"Freed {readable(total)}.")


def _freeable_in_runs(folders: list[Path]) -> list["Freeable"]:
    from macft.experiments.side_by_side import COMPARISON_PAGE
    from macft.runs.cleaning import freeable_in_runs
    from macft.runs.finding import run_folders

    run_by_location: dict[Path, Path] = {}
    for folder in folders:
        paths = run_folders(folder.expanduser())
        if not paths and folder.name != COMPARISON_PAGE:  # `SWEEP/*` names its page too.
            raise MacftError(f"{folder} is not a run, and holds none. `macft runs` lists those that there are.")
        run_by_location |= {path.resolve(): path for path in paths}
    return freeable_in_runs(list(run_by_location.values()))

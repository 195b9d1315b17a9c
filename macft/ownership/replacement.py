"""`train --overwrite` works in a folder of its own, so that the old result stays until there is a new one."""

import os
import shutil
from pathlib import Path

from macft.files import staged
from macft.notices import notice
from macft.ownership import records, run_outputs
from macft.ownership.outputs import refuse_clashes, staged_folder
from macft.ownership.records import RECIPE, REPLACEMENT, RUN


def put_in_place(output: Path) -> None:
    """Makes a finished replacement the run in `output`.

    The replacement stays whole until the end, so after a kill it serves readers, and this can be done again.
    """
    replacement = output / REPLACEMENT
    old, new = records.own_run_files(output), records.own_run_files(replacement)
    if RECIPE not in old and os.path.lexists(output / RECIPE):
        notice(f"{output / RECIPE} has been edited, so it stays as it is. {RUN} has this run's settings.")
        new -= {RECIPE}
    refuse_clashes(output, new, old)
    run_outputs.clear(output, old - {RUN})
    for name in sorted(new, key=lambda name: name != RUN):  # The record comes first, and says whose the rest are.
        with staged(output / name) as draft:
            _link(replacement / name, draft)
    result = records.result_folder(replacement)
    folders = dict.fromkeys(run_outputs.checkpoint_folders(replacement), records.own_checkpoint_files)
    for folder, own_files in (folders | {result: records.own_files}).items():
        with staged_folder(output / folder.relative_to(replacement), own_files, is_recorded=True) as draft:
            for name in own_files(folder):
                _link(folder / name, draft / name)
    discard(output)


def discard(output: Path) -> None:
    replacement = output / REPLACEMENT
    run_outputs.clear(replacement, records.own_run_files(replacement))
    for folder in (replacement / "checkpoints", replacement):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # As on exFAT, which has no links.
        shutil.copyfile(source, target)

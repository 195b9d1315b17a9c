"""Lets `train --overwrite` work in a folder of its own, so that the old result stays until there is a new one."""

import os
from collections.abc import Callable
from pathlib import Path

from macft.files import link_or_copy, staged
from macft.notices import notice
from macft.ownership import records, run_outputs
from macft.ownership.outputs import is_empty_folder, refuse_clashes, staged_folder
from macft.ownership.records import CHECKPOINTS, RECIPE, REPLACEMENT, RUN


def put_in_place(output: Path) -> None:
    """Makes a finished replacement the run in `output`.

    The replacement stays whole until the end, so after a kill it serves readers, and this can be done again.
    """
    replacement = output / REPLACEMENT
    old_names = records.owned_run_files(output)
    new_names = records.owned_run_files(replacement)
    if RECIPE not in old_names and os.path.lexists(output / RECIPE):
        notice(f"{output / RECIPE} has been edited, so it stays as it is. {RUN} has this run's settings.")
        new_names.discard(RECIPE)
    refuse_clashes(output, new_names, old_names)
    run_outputs.clear(output, old_names - {RUN})

    # The record comes first, since it says whose the other files are.
    for name in sorted(new_names, key=lambda name: name != RUN):
        with staged(output / name) as draft:
            link_or_copy(replacement / name, draft)
    for checkpoint in run_outputs.checkpoint_folders(replacement):
        _link_folder(checkpoint, output / CHECKPOINTS / checkpoint.name, records.owned_checkpoint_files)
    result = records.result_folder(replacement)
    _link_folder(result, output / result.name, records.owned_files)
    discard(output)


def discard(output: Path) -> None:
    """Removes the replacement in `output`, apart from any files of the user's in it."""
    replacement = output / REPLACEMENT
    run_outputs.clear(replacement, records.owned_run_files(replacement))
    for folder in (replacement / CHECKPOINTS, replacement):
        if is_empty_folder(folder):
            folder.rmdir()


def _link_folder(source: Path, target: Path, find_owned: Callable[[Path], set[str]]) -> None:
    with staged_folder(target, find_owned, has_file_list=True) as draft:
        for name in find_owned(source):
            (draft / name).parent.mkdir(exist_ok=True)
            link_or_copy(source / name, draft / name)

"""Finding the adapter or model that a run folder holds, and saying if the run was unfinished or diverged."""

from pathlib import Path

from macft.errors import MacftError
from macft.files import read_json
from macft.notices import notice
from macft.ownership.records import EXTENDED, REPLACEMENT, RUN, changed_files, has_result, result_folder, run_record
from macft.ownership.run_outputs import checkpoint_folders

VALID = "valid.safetensors"
"""A run's file of its tokenized validation examples."""
HELD_OUT_ROWS = "held-out.jsonl"
"""A run's file of the rows that it held out for validation."""
CALIBRATION = "calibration.safetensors"
"""A run's file of a sample of its tokenized training examples, on which a quantized export is calibrated."""
START = "start.safetensors"
"""A run's file of the first values of its trained tensors, where those cannot be derived again."""


def usable_result(run: Path) -> Path:
    """Returns the folder of a run's result or, if it is unfinished, of its latest intact checkpoint."""
    record = read_json(run / RUN)
    if checkpoint_folders(run / REPLACEMENT):
        notice(f"A run that is to replace the one in {run} is unfinished. Using the earlier one.")
    if has_result(run):
        if EXTENDED in record and "result" not in record:
            notice(f"The extension of the run in {run} is unfinished. Using the adapter that it has.")
        return result_folder(run)

    checkpoints = list(checkpoint_folders(run))
    if record.get(EXTENDED):
        # A kill may fall between removing an extended run's adapter and putting the new one in its place. The
        # checkpoint that the removed adapter was made from then comes first.
        earlier_result = f"step-{record[EXTENDED][-1]['kept_step']}"
        checkpoints.sort(key=lambda folder: folder.name != earlier_result)
    for checkpoint in checkpoints:
        if not changed_files(checkpoint):
            notice(f"The run in {run} is unfinished. Using its checkpoint {checkpoint.name}.")
            return checkpoint
    raise MacftError(f"The run in {run} has no complete checkpoint yet. Run its train command again.")


def enclosing_run(folder: Path) -> Path | None:
    """Returns the run that has this folder as its result or as a checkpoint, if there is one."""
    run = folder.parent
    if run.name == "checkpoints":
        run = run.parent
    if not run_record(run):
        return None
    if folder == result_folder(run) or folder in checkpoint_folders(run):
        return run
    return None


def refuse_untrained(folder: Path) -> None:
    """Refuses the result of a run that diverged before any checkpoint was better than its start."""
    if _step_kept_after_divergence(folder) == 0:
        raise MacftError(
            f"The run in {folder.parent} diverged, and kept the model as it began, with nothing learned. "
            "Train again, at a lower train.learning_rate."
        )


def say_if_diverged(folder: Path) -> None:
    """Gives a notice if this is the result of a run that diverged."""
    step = _step_kept_after_divergence(folder)
    if step == 0:
        notice(f"The run in {folder.parent} diverged. This is the model as it began, with nothing learned.")
    elif step is not None:
        notice(f"The run in {folder.parent} diverged. This is its best checkpoint, of step {step:,}.")


def _step_kept_after_divergence(folder: Path) -> int | None:
    """Returns the step of a diverged run's result, or None if the folder is no such result."""
    run = enclosing_run(folder)
    if not run or folder != result_folder(run):
        return None
    result = read_json(run / RUN).get("result", {})
    if not result.get("diverged"):
        return None
    return result.get("best_step") or 0

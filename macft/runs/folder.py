"""The run folder: locking it, keeping its run.json, and writing its files. `layout.py` lists what it holds."""

import datetime
import json
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from macft.adapters.metadata import FORMAT, check_format
from macft.backends.autotune import CHOICES, choices_of
from macft.backends.devices import Device
from macft.cache import remember
from macft.checksums import file_checksum
from macft.errors import MacftError, listing, require_utf8
from macft.files import encoded, json_safe, staged, sweep_drafts, write_error, write_json, write_text
from macft.json_types import JsonObject
from macft.models.identity import BaseRecord
from macft.notices import notice
from macft.ownership import records, replacement, run_outputs
from macft.ownership.outputs import refuse_clashes, remove_files
from macft.ownership.records import (
    ADAPTER,
    CHECKPOINTS,
    EXTENDED,
    FILES,
    MODEL,
    OVERLAP,
    RECIPE,
    REPLACEMENT,
    RUN,
    TEACHER_LOGITS,
    Checksums,
    has_result,
)
from macft.ownership.run_outputs import checkpoint_folders
from macft.recipe import Recipe
from macft.recipe_files import plain_settings, recipe_yaml
from macft.runs import migrations
from macft.runs.checkpoints import has_checkpoint
from macft.runs.layout import LOCK, METRICS
from macft.runs.metrics_log import is_training_step, read_metrics
from macft.tasks.datasets.dataset import Overlap

CHECKPOINT_READERS = "checkpoint-readers"
"""The cache's topic for the runs that read another run's checkpoint."""

_TRACKING_ID = "tracking_id"
_SECONDS_TO_WAIT_FOR_LOCK = 0.2  # `is_locked` takes it for an instant.


class RunFolder:
    """The folder that a run is written to.

    With --overwrite, an earlier run stays usable until the new one has finished. Until then `path` is a hidden
    subfolder of `output`.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.overwrites = overwrite
        self.record: JsonObject = {}
        """The content of run.json. Before `begin`, it is empty unless there is a run to continue."""
        if not overwrite and _has_weights(path):
            self.record = records.run_record(path) or {}
        self.recipe_text = ""
        """The run's recipe as YAML, from `begin` on."""

    @property
    def output(self) -> Path:
        """The folder where the run will be, once it has taken the place of any that it replaces."""
        if self.path.name == REPLACEMENT:
            return self.path.parent
        return self.path

    @property
    def started_on(self) -> datetime.date:
        """The day on which the run began. Some chat templates write the date, which a resume must not change."""
        if self.record:
            return datetime.date.fromisoformat(self.record["started_on"])
        return datetime.date.today()

    @property
    def result(self) -> JsonObject | None:
        """The stored result, if the run has finished and its weights are still there."""
        if not has_result(self.path):
            return None
        return self.record.get("result")

    @property
    def steps_before_extensions(self) -> list[int]:
        """The steps at which the run had ended, each time that it was extended."""
        return [earlier["steps"] for earlier in self.record.get(EXTENDED, [])]

    @property
    def steps_kept_before_extensions(self) -> list[int]:
        """The steps whose checkpoints were the run's result, each time that it was extended."""
        return [earlier["kept_step"] for earlier in self.record.get(EXTENDED, [])]

    @property
    def replaces_a_good_run(self) -> bool:
        """Whether this run is to overwrite one that has not diverged."""
        if self.path == self.output:
            return False
        earlier = records.run_record(self.output)
        if earlier is None:
            return False
        return not earlier.get("result", {}).get("diverged")

    def unfinished_replacement(self) -> "RunFolder | None":
        """Returns the run that --overwrite had begun here, if it was stopped before it finished."""
        path = self.path / REPLACEMENT
        if records.run_record(path) and _has_weights(path):
            return RunFolder(path, overwrite=False)
        return None

    def autotuned_choices(self, device: Device) -> JsonObject:
        """Returns the fields of `Device` that the run chose by timing, if it last ran on the same kind of chip."""
        choices = self.record.get("choices", {}).get(_chip_name(device), {})
        return {name: choices[name] for name in CHOICES if name in choices}

    def extend_to(self, steps: int) -> None:
        """Lengthens the stored run. Nothing is written before `begin`, and its adapter stays until the new end."""
        if not self.record:
            raise MacftError(f"There is no run in {self.path} to extend. Leave out --extend to start one.")
        old_steps = self.record["settings"]["train.steps"]
        result = self.result
        is_repeated_command = not result or EXTENDED in self.record
        if steps == old_steps and is_repeated_command:
            return
        if result and result.get("diverged"):
            raise MacftError(f"The run in {self.path} has diverged, and cannot be extended. Lower train.learning_rate.")
        if steps <= old_steps:
            raise MacftError(
                f"This run already has {old_steps:,} steps. To extend it, raise train.epochs or train.steps."
            )
        if result:
            self._reopen(result)
        self.record["settings"]["train.steps"] = steps

    def _reopen(self, result: JsonObject) -> None:
        """Moves a finished run's result into its list of earlier results."""
        last_step = result["steps"]
        kept_step = result.get("best_step") or last_step
        if not has_checkpoint(self.path, last_step) or not has_checkpoint(self.path, kept_step):
            raise MacftError(
                f"Extending needs the run's last and best checkpoints, and {self.path} no longer has them. "
                f"To continue from its adapter, train to another output with lora.init={self.path}"
            )
        earlier_result = {"steps": last_step, "kept_step": kept_step, "metrics": result["metrics"]}
        self.record.setdefault(EXTENDED, []).append(earlier_result)
        del self.record["result"]

    def begin(
        self,
        recipe: Recipe,
        fingerprints: dict[str, str],
        base: BaseRecord,
        started_on: datetime.date,
        device: Device,
        overlap: Overlap | None,
    ) -> None:
        """Removes what any other run left in the folder, and writes this run's run.json and recipe.yaml."""
        macft_files = records.owned_run_files(self.path)
        # A teacher's pass may have been stopped before the first checkpoint. Its files' names say whom they can serve.
        teacher_logits = _teacher_logits_among(macft_files) if recipe.teacher else set()
        if not self.record:
            run_outputs.clear(self.path, macft_files - {RUN, RECIPE} - teacher_logits)
            macft_files &= {RECIPE}
        checksums = self.record.get(FILES)
        if not checksums:
            checksums = {name: file_checksum(self.path / name) for name in macft_files - {RUN}}

        record: JsonObject = {
            "format": FORMAT,
            "started_on": started_on.isoformat(),
            "fingerprints": fingerprints,
        }
        for key in (EXTENDED, _TRACKING_ID):
            if key in self.record:
                record[key] = self.record[key]
        record |= migrations.version_marks(self.record)
        if overlap and overlap.are_left_out:
            record[OVERLAP] = {"rows": len(overlap.rows), "fingerprint": overlap.fingerprint}
        if device.kind != "cpu":
            record["choices"] = {_chip_name(device): choices_of(device)}
        record["base"] = base
        record["settings"] = plain_settings(recipe)
        record[FILES] = checksums | dict.fromkeys(sorted(teacher_logits))
        self.record = record
        self.add_logs(METRICS)

        # Paths in a recipe are relative to it, so this one still names its own folder after a move.
        self.recipe_text = recipe_yaml(recipe.with_changes({"output": "."}))
        if RECIPE not in macft_files and os.path.lexists(self.path / RECIPE):
            notice(f"{self.path / RECIPE} has been edited, so it stays as it is. {RUN} has this run's settings.")
            return
        with self.staged(RECIPE) as draft:
            draft.write_bytes(encoded(self.recipe_text))

    @contextmanager
    def staged(self, name: str) -> Iterator[Path]:
        """Yields a temporary path for one of the run's files, and moves the file into place afterwards.

        The file is listed in run.json before it is moved, so that a kill cannot leave it unlisted.
        """
        with staged(self.path / name) as draft:
            yield draft
            refuse_clashes(self.path, [name], records.owned_run_files(self.path))
            # It has no checksum yet: until it is in place, the file there may be an earlier one.
            self._add_files({name: None})
        self._add_files({name: file_checksum(self.path / name)})

    @contextmanager
    def staged_teacher_logits(self, file_name: str) -> Iterator[Path]:
        """Does what `staged` does, for a file in `TEACHER_LOGITS`. A damaged one is replaced."""
        name = f"{TEACHER_LOGITS}/{file_name}"
        refuse_clashes(self.path, [name], set(self.record[FILES]))
        with staged(self.path / name) as draft:
            yield draft
            self._add_files({name: None})

    def remove_teacher_logits(self, keep: set[str]) -> None:
        """Removes macft's files in `TEACHER_LOGITS`, other than those with these names."""
        kept = {f"{TEACHER_LOGITS}/{file_name}" for file_name in keep}
        unused = _teacher_logits_among(set(self.record[FILES])) - kept
        if unused:
            remove_files(self.path, unused & records.owned_run_files(self.path))
            self.record[FILES] = {name: value for name, value in self.record[FILES].items() if name not in unused}
            write_json(self.path / RUN, self.record)

    def tracking_id(self) -> str:
        """Returns the id by which trackers know the run. It is drawn at first use, and lasts through every resume."""
        if _TRACKING_ID not in self.record:
            self.record[_TRACKING_ID] = secrets.token_hex(8)
            write_json(self.path / RUN, self.record)
        return self.record[_TRACKING_ID]

    def add_logs(self, *names: str) -> None:
        """Lists files in run.json that keep growing, and so have no checksum."""
        self._add_files(dict.fromkeys(names))

    def _add_files(self, checksums: Checksums) -> None:
        self.record[FILES] = self.record[FILES] | checksums
        write_json(self.path / RUN, self.record)

    def log(self, line: JsonObject) -> None:
        """Appends a line to metrics.jsonl."""
        path = self.path / METRICS
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(json_safe(line)) + "\n")
        except OSError as error:
            raise write_error(path, error) from error

    def truncate_log(self, last_step: int, last_evaluated_step: int) -> None:
        """Removes the lines of metrics.jsonl that a resumed run will write again."""
        text_lines = []
        for line in read_metrics(self.path):
            limit = last_step if is_training_step(line) else last_evaluated_step
            if line["step"] <= limit:
                text_lines.append(json.dumps(line) + "\n")
        write_text(self.path / METRICS, "".join(text_lines))

    def finish(self, result: JsonObject, measures: JsonObject) -> None:
        """Stores the result, which marks the run as finished, and replaces any run that this one overwrites."""
        ending = json_safe({"result": result, "measures": measures})
        write_json(self.path / RUN, self.record | ending)
        if self.path != self.output:
            replacement.put_in_place(self.output)


@contextmanager
def lock_run_folder(
    path: Path, *, overwrite: bool, extend: bool, inputs: Sequence[Path], is_full_tuning: bool
) -> Iterator[RunFolder]:
    """Locks the output folder for one run, after checking that the run would replace no file of the user's.

    `inputs` are the files that the run reads. If the run fails before it has begun, nothing is left behind.
    """
    require_utf8(path, "output")
    if path.is_file():
        raise MacftError(f"output: {path} is a file.")
    folder_existed = path.exists()
    lock_existed = os.path.lexists(path / LOCK)
    record = records.run_record(path)
    if record:
        check_format(record, path)
    elif folder_existed:
        _refuse_other_files(path, overwrite)

    lock = _acquire_lock(path)
    try:
        _note_checkpoints_read(path, inputs)
        _clean_up_after_kill(path)
        result_name = MODEL if is_full_tuning else ADAPTER
        folder = RunFolder(path, overwrite)
        if extend or not folder.result:
            run_outputs.check(path, inputs, result_name)
        if overwrite and record and _has_weights(path):
            run_outputs.check(path / REPLACEMENT, inputs, result_name)
            folder = RunFolder(path / REPLACEMENT, overwrite)
        yield folder
    finally:
        has_teachers_work = overwrite and has_teacher_logits(path / REPLACEMENT)
        if not _has_weights(path / REPLACEMENT) and not has_teachers_work:
            with suppress(OSError):
                replacement.discard(path)
        lock.release()
        if not records.run_record(path):
            with suppress(OSError):
                if not lock_existed:
                    (path / LOCK).unlink(missing_ok=True)
                if not folder_existed:
                    path.rmdir()


def _note_checkpoints_read(run: Path, inputs: Sequence[Path]) -> None:
    """Lets `macft clean` find a run that reads another's checkpoint, however far apart the two lie."""
    paths = [Path(os.path.realpath(path)) for path in inputs]
    folders = [path if path.is_dir() else path.parent for path in paths]
    checkpoints = sorted({str(folder) for folder in folders if folder.parent.name.lower() == CHECKPOINTS})
    if checkpoints:
        location = str(run.resolve())
        remember(CHECKPOINT_READERS, location, {"run": location, "folders": checkpoints})


def _refuse_other_files(path: Path, overwrite: bool) -> None:
    """Raises if a folder that is not a run holds files that the user may not want a run beside."""
    if not overwrite:
        names = sorted(entry.name for entry in path.iterdir() if not entry.name.startswith("."))
        if names:
            raise MacftError(
                f"{path} is not a run, and holds {listing(names, 3)}. "
                "Choose another output, or add --overwrite to train beside that."
            )
    _refuse_users_lock_file(path)


def _refuse_users_lock_file(path: Path) -> None:
    """Locking a file empties it, and macft's own is always empty."""
    lock_file = path / LOCK
    if lock_file.is_file() and lock_file.stat().st_size > 0:
        refuse_clashes(path, [LOCK], set())


def is_locked(run: Path) -> bool:
    """Tells whether some process is training in the folder."""
    lock_file = run / LOCK
    if not lock_file.is_file() or lock_file.stat().st_size > 0:
        return False
    try:
        with FileLock(lock_file, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # The folder may be someone else's, or on a disk that is read-only.
        return False


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Keeps any training out of a run's folder for the length of the block."""
    _refuse_users_lock_file(run)
    lock = _acquire_lock(run)
    try:
        yield
    finally:
        lock.release()


def _acquire_lock(path: Path) -> FileLock:
    lock = FileLock(path / LOCK, timeout=_SECONDS_TO_WAIT_FOR_LOCK)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise MacftError(
            f"{path} is locked: another run is using it now. Stop that one, or choose another output."
        ) from None
    except OSError as error:
        raise write_error(path, error) from error
    return lock


def _clean_up_after_kill(path: Path) -> None:
    """Removes half-written files, and completes a replacement that was interrupted while it was moved into place."""
    run_names = f"{records.RUN_NAMES}|{ADAPTER}|{MODEL}|{re.escape(REPLACEMENT)}"
    for run in (path, path / REPLACEMENT):
        sweep_drafts(run, run_names, has_lock=True)
        sweep_drafts(run / "checkpoints", r"(damaged-)?step-[\d-]+", has_lock=True)
        sweep_drafts(run / TEACHER_LOGITS, ".*", has_lock=True)
    if records.is_finished(path / REPLACEMENT):
        replacement.put_in_place(path)


def _has_weights(run: Path) -> bool:
    """Tells whether the folder holds anything that training produced: a result or a checkpoint."""
    return has_result(run) or bool(checkpoint_folders(run))


def has_teacher_logits(run: Path) -> bool:
    """Tells whether a teacher has stored any of its work in the folder."""
    return any((run / TEACHER_LOGITS).glob("*.safetensors"))


def _teacher_logits_among(names: set[str]) -> set[str]:
    return {name for name in names if name.startswith(f"{TEACHER_LOGITS}/")}


def _chip_name(device: Device) -> str:
    return f"{device.backend} on {device.description}"

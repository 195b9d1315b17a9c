"""The run folder: its lock, its record of what the run is, and its log of metrics."""

import datetime
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from macft.adapters.source import FORMAT, check_format
from macft.backends.autotune import CHOICES, choices_of
from macft.backends.devices import Device
from macft.checksums import file_checksum
from macft.errors import MacftError, listing, require_utf8
from macft.files import encoded, json_safe, staged, sweep_drafts, write_error, write_json, write_text
from macft.models.identity import BaseRecord, base_change
from macft.models.weights.store import Weights
from macft.notices import notice
from macft.ownership import records, replacement, run_outputs
from macft.ownership.outputs import refuse_clashes
from macft.ownership.records import (
    ADAPTER,
    EXTENDED,
    FILES,
    MODEL,
    OVERLAP,
    RECIPE,
    REPLACEMENT,
    RUN,
    Checksums,
    has_result,
)
from macft.ownership.run_outputs import checkpoint_folders
from macft.recipe import Recipe
from macft.recipe_files import plain_settings, recipe_yaml, without_scorers_folders
from macft.tasks.dataset import Overlap

METRICS, REPORT = "metrics.jsonl", "report.html"
REFERENCE = "reference.safetensors"
_LOCK, _CHOICES, _SPLIT = ".lock", "choices", "split"
_READING = 3
"""Raised whenever some rows give other tokens than they did, so that an older run is told why it cannot resume."""
REWARD_COLUMNS = "the columns that a function of yours reads"
# What the data, the model and lora.init hold is compared by fingerprint, so their files may move.
_FREE_KEYS = (
    "machine.",
    "data.",
    "model",
    "output",
    "push",
    "tensorboard",
    "lora.init",
    "train.save_every",
    "train.epochs",
)
_DECIDED_BY_INIT = ("lora.rank", "lora.alpha", "lora.layers", "lora.targets", "lora.experts")
# What a run had that was stored before these keys were there.
_ADDED_KEYS = {"train.score": "none", "train.best_by": "loss", "method": "lora", "new_tokens": []}


class RunFolder:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.overwrites = path, overwrite
        record = {} if overwrite else records.run_record(path) or {}
        self.record: dict[str, Any] = record if _has_work(path) else {}
        """Empty unless there is a run to continue."""
        self.recipe_text = ""

    @property
    def output(self) -> Path:
        """Where the run will be, once it has taken the place of any that it replaces."""
        return self.path.parent if self.path.name == REPLACEMENT else self.path

    @property
    def is_legacy(self) -> bool:
        return bool(self.record) and _SPLIT not in self.record

    def unfinished_replacement(self) -> "RunFolder | None":
        """What `--overwrite` had begun here when it was stopped."""
        path = self.path / REPLACEMENT
        return RunFolder(path, overwrite=False) if records.run_record(path) and _has_work(path) else None

    @property
    def started_on(self) -> datetime.date:
        return datetime.date.fromisoformat(self.record["started_on"]) if self.record else datetime.date.today()

    @property
    def result(self) -> dict[str, Any] | None:
        return self.record.get("result") if has_result(self.path) else None

    @property
    def earlier_steps(self) -> list[int]:
        """Of the checkpoints that were its result before each extension."""
        return [earlier["kept_step"] for earlier in self.record.get(EXTENDED, [])]

    def extend_to(self, steps: int) -> None:
        """Makes this the longer run. Nothing is written before `begin`, and the adapter stays until the end."""
        if not self.record:
            raise MacftError(f"There is no run in {self.path} to extend. Leave out --extend to start one.")
        before, result = self.record["settings"]["train.steps"], self.result
        if steps == before and (not result or EXTENDED in self.record):
            return
        if result and result.get("diverged"):
            raise MacftError(f"The run in {self.path} has diverged, and cannot be extended. Lower train.learning_rate.")
        if steps <= before:
            raise MacftError(f"This run already has {before:,} steps. To extend it, raise train.epochs or train.steps.")
        if result:
            earlier = {"steps": result["steps"], "kept_step": result.get("best_step") or result["steps"]}
            if not {f"step-{step}" for step in earlier.values()} <= {own.name for own in checkpoint_folders(self.path)}:
                raise MacftError(
                    f"Extending needs the run's last and best checkpoints, and {self.path} no longer has them. To go "
                    f"on from its adapter, train to another output with lora.init={self.path}"
                )
            self.record[EXTENDED] = [*self.record.get(EXTENDED, []), earlier | {"metrics": result["metrics"]}]
            del self.record["result"]
        self.record["settings"]["train.steps"] = steps

    def way_on(self) -> str:
        """For a run whose rows were read by older rules: the likely cause, and how to keep what it learned."""
        if not self.record or self.record.get("reading") == _READING:
            return ""
        start = self.path / ADAPTER if has_result(self.path) else checkpoint_folders(self.path)[0]
        return (
            f"An earlier macft began this run, and read some rows wrongly. If the data is unchanged, that is "
            f"the cause. To go on from its weights, train to another output with lora.init={start}"
        )

    def check_same(self, recipe: Recipe, fingerprints: dict[str, str], weights: Weights | None = None) -> None:
        """Refuses to continue a run that this recipe would not have made."""
        if not self.record:
            return
        before, now = self.record["settings"], json.loads(json.dumps(plain_settings(recipe)))
        before, now = map(without_scorers_folders, (_ADDED_KEYS | before, now))  # Their files may move too.
        changed = [key for key in before if key in now and before[key] != now[key]]
        stored = {REWARD_COLUMNS: fingerprints.get(REWARD_COLUMNS)} | self.record["fingerprints"]
        differing = [name for name, value in fingerprints.items() if stored.get(name) != value]
        free_keys = _FREE_KEYS + (_DECIDED_BY_INIT if recipe.lora.init else ())
        named = [key for key in changed if not key.startswith(free_keys)]
        if "train.steps" in named and "train.epochs" in changed:
            named.insert(0, "train.epochs")
        if any(name.startswith("data.") for name in differing):
            named = [key for key in changed if key.startswith("data.") and key not in differing] + named
        reasons = [f"the content of {name} has changed" for name in differing]
        if weights and "base" in self.record and "model" not in differing:
            change = base_change(self.record["base"], weights)
            reasons += [f"the content of model has changed, in that {change}"] if change else []
        reasons += [f"{key} was {before[key]} and is now {now[key]}" for key in named]
        changed_data = [name for name in differing if name.startswith("data.")]
        if changed_data and (way_on := self.way_on()):
            raise MacftError(f"Cannot resume: {changed_data[0]} gives other tokens or labels than it did. {way_on}")
        if reasons:
            differs_in_length = not differing and set(named) <= {"train.steps", "train.epochs"}
            is_longer = differs_in_length and now["train.steps"] > before["train.steps"]
            if differs_in_length and not is_longer and self.earlier_steps and not self.result:
                raise MacftError(
                    f"The run in {self.path} was being extended, and has its earlier adapter until that is done. "
                    f"To finish it, add train.steps={before['train.steps']}"
                )
            raise MacftError(
                f"{self.output} holds another run: {'; '.join(reason[:160] for reason in reasons[:6])}. "
                f"{'Add --extend to carry it on. ' * is_longer}Choose another output, or add --overwrite to replace it."
            )

    def choices_on(self, device: Device) -> dict[str, Any]:
        """What the run chose by timing, if it last ran on such a device."""
        chosen = self.record.get(_CHOICES, {}).get(_chip(device), {})
        return {name: chosen[name] for name in CHOICES if name in chosen}

    def begin(
        self,
        recipe: Recipe,
        fingerprints: dict[str, str],
        base: BaseRecord,
        started_on: datetime.date,
        device: Device,
        overlap: Overlap | None,
    ) -> None:
        """Clears what any other run left, and records this one."""
        own = records.own_run_files(self.path)
        if not self.record:
            run_outputs.clear(self.path, own - {RUN, RECIPE})
            own &= {RECIPE}
        files: Checksums = self.record.get(FILES) or {name: file_checksum(self.path / name) for name in own - {RUN}}
        earlier = {EXTENDED: self.record[EXTENDED]} if EXTENDED in self.record else {}
        split = {} if self.is_legacy else {_SPLIT: "by input"}
        self.record = {"format": FORMAT, "started_on": started_on.isoformat(), "fingerprints": fingerprints}
        self.record |= earlier | split
        if overlap and overlap.are_left_out:
            self.record[OVERLAP] = {"rows": len(overlap.rows), "fingerprint": overlap.fingerprint}
        self.record["reading"] = _READING
        self.record |= {} if device.kind == "cpu" else {_CHOICES: {_chip(device): choices_of(device)}}
        self.record |= {"base": base, "settings": plain_settings(recipe), FILES: files}
        self.add_logs(METRICS)
        # Paths in a recipe are relative to it, so this one still names its own folder after a move.
        self.recipe_text = recipe_yaml(recipe.with_changes({"output": "."}))
        if RECIPE not in own and os.path.lexists(self.path / RECIPE):
            notice(f"{self.path / RECIPE} has been edited, so it stays as it is. {RUN} has this run's settings.")
            return
        with self.staged(RECIPE) as draft:
            draft.write_bytes(encoded(self.recipe_text))

    @contextmanager
    def staged(self, name: str) -> Iterator[Path]:
        """Yields the draft of one of the run's files. It is recorded first, so a kill cannot leave it unrecorded."""
        with staged(self.path / name) as draft:
            yield draft
            refuse_clashes(self.path, [name], records.own_run_files(self.path))
            self._add_files({name: None})  # Until it is in place, the file there may be an earlier one.
        self._add_files({name: file_checksum(self.path / name)})

    def add_logs(self, *names: str) -> None:
        self._add_files(dict.fromkeys(names))

    def _add_files(self, checksums: Checksums) -> None:
        self.record[FILES] = self.record[FILES] | checksums
        write_json(self.path / RUN, self.record)

    def rewind(self, step: int, evaluated_step: int) -> None:
        """Drops the metrics of what will be done again."""
        kept = [r for r in read_metrics(self.path) if r["step"] <= (step if "loss" in r else evaluated_step)]
        write_text(self.path / METRICS, "".join(json.dumps(record) + "\n" for record in kept))

    def log(self, record: dict[str, Any]) -> None:
        try:
            with (self.path / METRICS).open("a", encoding="utf-8") as file:
                file.write(json.dumps(json_safe(record)) + "\n")
        except OSError as error:
            raise write_error(self.path / METRICS, error) from error

    def finish(self, result: dict[str, Any], measures: dict[str, Any]) -> None:
        write_json(self.path / RUN, self.record | json_safe({"result": result, "measures": measures}))
        if self.path != self.output:
            replacement.put_in_place(self.output)

    @property
    def replaces_a_sound_run(self) -> bool:
        earlier = records.run_record(self.output) if self.path != self.output else None
        return earlier is not None and not earlier.get("result", {}).get("diverged")


@contextmanager
def claim(
    path: Path, overwrite: bool, inputs: Sequence[Path], extend: bool = False, is_full: bool = False
) -> Iterator[RunFolder]:
    require_utf8(path, "output")
    if path.is_file():
        raise MacftError(f"output: {path} is a file.")
    is_new, had_lock, record = not path.exists(), os.path.lexists(path / _LOCK), records.run_record(path)
    if record:
        check_format(record, path)
    elif not is_new and not overwrite:
        others = sorted(entry.name for entry in path.iterdir() if not entry.name.startswith("."))
        if others:
            raise MacftError(
                f"{path} is not a run, and holds {listing(others, 3)}. "
                "Choose another output, or add --overwrite to train beside that."
            )
    if not record and (path / _LOCK).is_file() and (path / _LOCK).stat().st_size:
        refuse_clashes(path, [_LOCK], set())  # Locking a file empties it.
    lock = FileLock(path / _LOCK, timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise MacftError(
            f"{path} is locked: another run is using it now. Stop that one, or choose another output."
        ) from None
    except OSError as error:
        raise write_error(path, error) from error
    try:
        for place in (path, path / REPLACEMENT):
            sweep_drafts(place, f"{records.RUN_NAMES}|{ADAPTER}|{MODEL}|{re.escape(REPLACEMENT)}", has_lock=True)
            sweep_drafts(place / "checkpoints", r"(damaged-)?step-[\d-]+", has_lock=True)
        if records.is_finished(path / REPLACEMENT):
            replacement.put_in_place(path)
        folder, result = RunFolder(path, overwrite), MODEL if is_full else ADAPTER
        if extend or not folder.result:
            run_outputs.check(path, inputs, result)
        if overwrite and record and _has_work(path):
            run_outputs.check(path / REPLACEMENT, inputs, result)
            folder = RunFolder(path / REPLACEMENT, overwrite)
        yield folder
    finally:
        if not _has_work(path / REPLACEMENT):
            with suppress(OSError):
                replacement.discard(path)
        lock.release()
        if not records.run_record(path):
            with suppress(OSError):
                if not had_lock:
                    (path / _LOCK).unlink(missing_ok=True)
                if is_new:
                    path.rmdir()


def read_metrics(run: Path) -> list[dict[str, Any]]:
    lines = []
    for line in (run / METRICS).read_bytes().splitlines() if (run / METRICS).is_file() else []:
        with suppress(ValueError):  # A kill may have cut the last line short.
            lines.append(json.loads(line))
    return lines


def validation_metrics(line: dict[str, Any]) -> dict[str, float]:
    """The measures in a line of metrics.jsonl, if it is an evaluation's."""
    names = (key for key in line if key.startswith("valid_") and not key.endswith(("seconds", "bytes")))
    return {key: line[key] for key in names if line[key] is not None}


def starting_metrics(run: Path) -> dict[str, float]:
    return next((validation_metrics(line) for line in read_metrics(run) if line["step"] == 0), {})


def _has_work(run: Path) -> bool:
    return has_result(run) or bool(checkpoint_folders(run))


def _chip(device: Device) -> str:
    return f"{device.backend} on {device.description}"

"""The run folder: its lock, its record of what the run is, and its log of metrics."""

import datetime
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from macft.errors import MacftError, listing
from macft.files import PARTIAL, discard, json_safe, read_json, sweep_partial, write_error, write_json, write_text
from macft.models.source import FORMAT, RUN, VALID, check_format, checkpoint_folders
from macft.recipe import Recipe
from macft.recipe_files import plain_settings, recipe_yaml

METRICS, RECIPE, REPORT, ADAPTER = "metrics.jsonl", "recipe.yaml", "report.html", "adapter"
REFERENCE, START = "reference.safetensors", "start.safetensors"
_LOCK = ".lock"
_OWN_NAMES = ("checkpoints", ADAPTER, "tensorboard", REPORT, METRICS, RECIPE, VALID, REFERENCE, START, "compare.png")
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


class RunFolder:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        record = read_json(path / RUN) if (path / RUN).is_file() and not overwrite else {}
        if record:
            check_format(record, path)
        has_work = (path / ADAPTER).is_dir() or bool(checkpoint_folders(path))
        self.record: dict[str, Any] = record if has_work else {}
        """Empty unless there is a run to continue."""

    @property
    def started_on(self) -> datetime.date:
        return datetime.date.fromisoformat(self.record["started_on"]) if self.record else datetime.date.today()

    @property
    def result(self) -> dict[str, Any] | None:
        return self.record.get("result") if (self.path / ADAPTER).is_dir() else None

    def check_same(self, recipe: Recipe, fingerprints: dict[str, str]) -> None:
        """Refuses to continue a run that this recipe would not have made."""
        if not self.record:
            return
        before, now = self.record["settings"], json.loads(json.dumps(plain_settings(recipe)))
        changed = [key for key in before if key in now and before[key] != now[key]]
        differing = [name for name, value in fingerprints.items() if self.record["fingerprints"].get(name) != value]
        named = [key for key in changed if not key.startswith(_FREE_KEYS)]
        if "train.steps" in named and "train.epochs" in changed:
            named.insert(0, "train.epochs")
        if any(name.startswith("data.") for name in differing):
            named = [key for key in changed if key.startswith("data.") and key not in differing] + named
        reasons = [f"the content of {name} has changed" for name in differing]
        reasons += [f"{key} was {before[key]} and is now {now[key]}" for key in named]
        if reasons:
            raise MacftError(
                f"{self.path} holds another run: {'; '.join(reason[:160] for reason in reasons[:6])}. "
                "Choose another output, or add --overwrite to replace it."
            )

    def begin(self, recipe: Recipe, fingerprints: dict[str, str], started_on: datetime.date) -> None:
        """Clears what any other run left, and records this one."""
        if not self.record:
            for name in _OWN_NAMES:
                if os.path.lexists(self.path / name):
                    discard(self.path / name)
        self.record = {"format": FORMAT, "started_on": started_on.isoformat(), "fingerprints": fingerprints}
        self.record["settings"] = plain_settings(recipe)
        write_json(self.path / RUN, self.record)
        # Paths in a recipe are relative to it, so this one still names its own folder after a move.
        write_text(self.path / RECIPE, recipe_yaml(recipe.with_changes({"output": "."})))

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

    def finish(self, result: dict[str, Any]) -> None:
        write_json(self.path / RUN, self.record | {"result": json_safe(result)})


@contextmanager
def claim(path: Path, overwrite: bool) -> Iterator[RunFolder]:
    if path.is_file():
        raise MacftError(f"output: {path} is a file.")
    is_new = not path.exists()
    if not is_new and not (path / RUN).is_file() and not overwrite:
        others = sorted(entry.name for entry in path.iterdir() if not entry.name.startswith((".", PARTIAL)))
        if others:
            raise MacftError(
                f"{path} is not a run, and holds {listing(others, 3)}. Choose another output, or add --overwrite."
            )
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
        for folder in (path, path / "checkpoints"):
            sweep_partial(folder)
        yield RunFolder(path, overwrite)
    finally:
        lock.release()
        if is_new and not (path / RUN).exists():
            with suppress(OSError):
                (path / _LOCK).unlink(missing_ok=True)
                path.rmdir()


def read_metrics(run: Path) -> list[dict[str, Any]]:
    records = []
    for line in (run / METRICS).read_bytes().splitlines() if (run / METRICS).is_file() else []:
        with suppress(ValueError):  # A kill may have cut the last line short.
            records.append(json.loads(line))
    return records

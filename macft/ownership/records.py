"""Which files in a folder macft wrote.

A run's run.json, and the macft.json of an export, adapter or checkpoint, list them under `files`, each with its
checksum. A file that has changed since is the user's. Folders from before that list are known by their layout.
"""

import re
from pathlib import Path
from typing import Any

from macft.cache import of_file
from macft.checksums import checksum, file_checksum
from macft.errors import MacftError
from macft.files import read_json, write_json

METADATA, RUN, FILES, EXTENDED = "macft.json", "run.json", "files", "extended"
OVERLAP = "left_out_of_validation"
ADAPTER, MODEL, RECIPE = "adapter", "model", "recipe.yaml"
CONFIGS = ("adapter_config.json", "config.json")
REPLACEMENT = ".replacement"
"""Within a run folder: where `train --overwrite` works until it has a result."""
PLOT, PLOT_MAKER = "compare.png", "Drawn by macft compare"
Checksums = dict[str, str | None]
"""By path within the folder. A log, which grows, has none."""

_TOKENIZER = r"tokenizer\.json|tokenizer_config\.json|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
ADAPTER_NAMES = rf"macft\.json|adapter_config\.json|adapter_model\.safetensors|{_TOKENIZER}"
CHECKPOINT_NAMES = rf"{ADAPTER_NAMES}|optimizer\.safetensors|progress\.json"
LOADED_NAMES = r"model.*\.safetensors(\.index\.json)?|adapter_config\.json"
"""Left beside a new model, such files would be loaded with it or in its place."""
_UNLISTED_RUN = r"run\.json|recipe\.yaml|metrics\.jsonl|report\.html|(valid|start|reference)\.safetensors"
RUN_NAMES = rf"{_UNLISTED_RUN}|held-out\.jsonl"
_LARGEST_PLOT = 1 << 22
_WORTH_REMEMBERING = 1 << 28
# What format 1 wrote with no list, by the file that tells the kind of folder.
_UNLISTED = {
    "progress.json": CHECKPOINT_NAMES,
    "adapter_model.safetensors": ADAPTER_NAMES,
    "adapters.safetensors": rf"adapter_config\.json|adapters\.safetensors|{_TOKENIZER}",
    "config.json": rf"(generation_)?config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|{_TOKENIZER}",
    "model.gguf": r"model\.gguf|Modelfile",
}


def add_record(folder: Path) -> None:
    """Lists, in its macft.json, every other file of a folder that macft has just written."""
    checksums = {name: file_checksum(folder / name) for name in file_names(folder) if name != METADATA}
    write_json(folder / METADATA, read_json(folder / METADATA) | {FILES: checksums})


def run_record(folder: Path) -> dict[str, Any] | None:
    """run.json, unless it is another program's."""
    return _record(folder / RUN, "fingerprints", "settings")


def result_folder(run: Path) -> Path:
    """A run of full tuning has a model in its adapter's place."""
    return run / (MODEL if (run_record(run) or {}).get("settings", {}).get("method") == "full" else ADAPTER)


def has_result(run: Path) -> bool:
    """The config is the last of a result's files to come, and the first to go."""
    return any((result_folder(run) / name).is_file() for name in CONFIGS)


def is_finished(run: Path) -> bool:
    return "result" in (run_record(run) or {}) and has_result(run)


def current_run(output: Path) -> Path:
    """The folder itself, unless a kill came while a finished replacement was being put in its place."""
    return output / REPLACEMENT if is_finished(output / REPLACEMENT) else output


def metadata_record(folder: Path) -> dict[str, Any] | None:
    return _record(folder / METADATA, "task", "recipe")


def own_files(folder: Path) -> set[str]:
    """The files of an export or adapter that macft wrote, and that are still as it left them."""
    record = metadata_record(folder)
    if record is None:
        return set()
    if FILES in record:
        return {METADATA} | unchanged(folder, record[FILES])
    names = next((names for telling, names in _UNLISTED.items() if (folder / telling).is_file()), "")
    return {METADATA} | matching(folder, names)


def own_run_files(run: Path) -> set[str]:
    """The same for a run folder, apart from its adapter and its checkpoints."""
    record = run_record(run)
    if record is None:
        return set()
    plot = {PLOT} if is_own_plot(run / PLOT) else set()
    if FILES in record:
        return {RUN} | unchanged(run, record[FILES]) | plot
    logs = r"|tensorboard/events\.out\.tfevents\.[^/]+" if record["settings"].get("tensorboard") else ""
    return matching(run, _UNLISTED_RUN + logs) | plot


def own_checkpoint_files(folder: Path) -> set[str]:
    """By name, since a damaged checkpoint, whose record may be lost too, is still macft's."""
    listed = (metadata_record(folder) or {}).get(FILES, {})
    return matching(folder, "|".join([CHECKPOINT_NAMES, *map(re.escape, listed)]))


def is_own_plot(path: Path) -> bool:
    """A plot may lie anywhere, so its record is in its own metadata. Format 1's is known by its place, or its title."""
    if not path.is_file() or path.is_symlink() or path.stat().st_size > _LARGEST_PLOT:
        return False
    content = path.read_bytes()
    if PLOT_MAKER.encode() in content or b">cosine distance between the base's and the tuned embedding<" in content:
        return True
    run = run_record(path.parent) if path.name == PLOT and b"Matplotlib version" in content else None
    return run is not None and (FILES not in run or run[FILES].get(PLOT) == checksum(content))


def changed_files(folder: Path, only: str = ".*") -> list[str]:
    """Those that macft.json lists, and that are gone or differ."""
    listed = (metadata_record(folder) or {}).get(FILES, {})
    wanted = {name: value for name, value in listed.items() if re.fullmatch(only, name)}
    return sorted(wanted.keys() - {name for name in wanted if _is_intact(folder / name, wanted[name])})


def refuse_damaged_weights(folder: Path) -> None:
    """Of a folder that macft wrote. Those from elsewhere have no checksums."""
    if changed := changed_files(folder, r".*\.(safetensors|gguf)"):
        raise MacftError(
            f"{folder / changed[0]} is not as macft wrote it: it is damaged, replaced or gone. Copy or export it "
            f"again. If you changed it on purpose, remove the entry {FILES!r} from the {METADATA} beside it."
        )


def unchanged(folder: Path, checksums: Checksums) -> set[str]:
    # Going by what is in the folder keeps a record from naming anything outside it.
    listed = (name for name in file_names(folder) if name in checksums and not (folder / name).is_symlink())
    return {name for name in listed if _is_intact(folder / name, checksums[name])}


def matching(folder: Path, pattern: str) -> set[str]:
    return {name for name in file_names(folder) if re.fullmatch(pattern, name) and not (folder / name).is_symlink()}


def file_names(folder: Path) -> list[str]:
    """As deep as macft writes: a run's output may be a folder with a great many other things in it."""
    paths = [*folder.glob("*"), *folder.glob("tensorboard/*"), *folder.glob("additional_chat_templates/*")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _is_intact(path: Path, recorded: str | None) -> bool:
    return path.is_file() and (recorded is None or remembered_checksum(path) == recorded)


def remembered_checksum(path: Path) -> str:
    """A model's weights are checked at each load, and read for that only once."""
    if path.stat().st_size < _WORTH_REMEMBERING:
        return file_checksum(path)
    return of_file("file-checksums", path, lambda: {"checksum": file_checksum(path)})["checksum"]


def _record(path: Path, *keys: str) -> dict[str, Any] | None:
    try:
        record = read_json(path) if path.is_file() else {}
    except MacftError:
        return None
    is_whole = all(key in record for key in ("format", *keys))
    return record if is_whole and all(isinstance(record.get(key, {}), dict) for key in (FILES, "settings")) else None

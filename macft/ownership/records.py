"""Tells which files in a folder macft wrote. Those are the files that it owns.

A run's run.json, and the macft.json of an export, adapter or checkpoint, are the folder's record. It lists the files
under `files`, each with its checksum, and a file that has changed since is the user's. The earliest releases wrote no
such list, under the same `format` number. Their legacy folders are known by the names of their files.
"""

import re
from pathlib import Path

from macft.cache import cached_for_file
from macft.checksums import checksum, file_checksum
from macft.errors import MacftError
from macft.files import read_json, write_json
from macft.json_types import JsonObject

# The names of files and folders.
METADATA = "macft.json"
RUN = "run.json"
RECIPE = "recipe.yaml"
ADAPTER = "adapter"
MODEL = "model"
CHECKPOINTS = "checkpoints"
TEACHER_LOGITS = "teacher-logits"
"""A run's folder of what its teacher has computed. Each file there holds its own checksum, and is listed with none."""
CONFIGS = ("adapter_config.json", "config.json")
REPLACEMENT = ".replacement"
"""The folder within a run in which `train --overwrite` works until it has a result."""
PLOT = "compare.png"

# The keys of a record.
FILES = "files"
EXTENDED = "extended"
OVERLAP = "left_out_of_validation"

PLOT_MAKER = "Drawn by macft compare"
"""The text in a plot's own metadata that shows it to be macft's."""
Checksums = dict[str, str | None]
"""Checksums by path within the folder. A log, which grows, has none."""

# Regular expressions for the names of the files in each kind of folder.
_TOKENIZER = r"tokenizer\.json|tokenizer_config\.json|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
SENTENCE_MODULE_NAMES = (
    r"(modules|config_sentence_transformers|sentence_bert_config|\d+_(Pooling|Dense)/config)\.json"
    r"|\d+_Dense/model\.safetensors"
)
ADAPTER_NAMES = rf"macft\.json|adapter_config\.json|adapter_model\.safetensors|{_TOKENIZER}"
CHECKPOINT_NAMES = rf"{ADAPTER_NAMES}|{SENTENCE_MODULE_NAMES}|optimizer\.safetensors|progress\.json"
LOADED_NAMES = r"model.*\.safetensors(\.index\.json)?|adapter_config\.json"
"""Left beside a new model, such files would be loaded with it or in its place."""
_LEGACY_RUN_NAMES = r"run\.json|recipe\.yaml|metrics\.jsonl|report\.html|(valid|start|reference)\.safetensors"
RUN_NAMES = rf"{_LEGACY_RUN_NAMES}|held-out\.jsonl|calibration\.safetensors|replay-answers\.jsonl"
_TENSORBOARD_NAMES = r"tensorboard/events\.out\.tfevents\.[^/]+"
# The files of a legacy folder, by the one file that shows which kind of folder it is.
_LEGACY_NAMES = {
    "progress.json": CHECKPOINT_NAMES,
    "adapter_model.safetensors": ADAPTER_NAMES,
    "adapters.safetensors": rf"adapter_config\.json|adapters\.safetensors|{_TOKENIZER}",
    "config.json": rf"(generation_)?config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|{_TOKENIZER}",
    "model.gguf": r"model\.gguf|Modelfile",
}
_LEGACY_PLOT_TITLE = b">cosine distance between the base's and the tuned embedding<"

_MAX_PLOT_BYTES = 1 << 22
# A smaller file is quick to read again.
_MIN_BYTES_TO_CACHE_CHECKSUM = 1 << 28


def add_record(folder: Path) -> None:
    """Lists in its macft.json every other file of a folder that macft has just written."""
    checksums = {name: file_checksum(folder / name) for name in file_names(folder) if name != METADATA}
    record = read_json(folder / METADATA)
    record[FILES] = checksums
    write_json(folder / METADATA, record)


def run_record(folder: Path) -> JsonObject | None:
    """Returns the folder's run.json, unless it is missing, damaged or another program's."""
    return _read_record(folder / RUN, "fingerprints", "settings")


def metadata_record(folder: Path) -> JsonObject | None:
    """Returns the folder's macft.json, unless it is missing, damaged or another program's."""
    return _read_record(folder / METADATA, "task", "recipe")


def result_folder(run: Path) -> Path:
    """Returns the folder of a run's adapter or, for full tuning, of its model."""
    record = run_record(run)
    if record is not None and record["settings"].get("method") == "full":
        return run / MODEL
    return run / ADAPTER


def has_result(run: Path) -> bool:
    """Tells whether a run holds a whole result. Its config is the last of its files to come, and the first to go."""
    folder = result_folder(run)
    return any((folder / name).is_file() for name in CONFIGS)


def is_finished(run: Path) -> bool:
    record = run_record(run)
    return record is not None and "result" in record and has_result(run)


def current_run(output: Path) -> Path:
    """Returns the folder to read a run from.

    That is `output`, unless a kill came while a finished replacement was being put in its place.
    """
    if is_finished(output / REPLACEMENT):
        return output / REPLACEMENT
    return output


def owned_files(folder: Path) -> set[str]:
    """Returns the files of an export or adapter that macft wrote, and that are still as it left them."""
    record = metadata_record(folder)
    if record is None:
        return set()
    if FILES in record:
        return {METADATA} | unchanged(folder, record[FILES])
    for telltale, pattern in _LEGACY_NAMES.items():
        if (folder / telltale).is_file():
            return {METADATA} | matching_files(folder, pattern)
    return {METADATA}


def owned_run_files(run: Path) -> set[str]:
    """Returns the unchanged files that macft wrote in a run folder, apart from its result and its checkpoints."""
    record = run_record(run)
    if record is None:
        return set()
    if FILES in record:
        names = {RUN} | unchanged(run, record[FILES])
    else:
        names = matching_files(run, _LEGACY_RUN_NAMES)
        if record["settings"].get("tensorboard"):
            names |= matching_files(run, _TENSORBOARD_NAMES)
    if is_own_plot(run / PLOT):
        names.add(PLOT)
    return names


def owned_checkpoint_files(folder: Path) -> set[str]:
    """Returns a checkpoint's files by name alone: a damaged one, whose record may be lost too, is still macft's."""
    listed_names = map(re.escape, _listed_checksums(folder))
    return matching_files(folder, "|".join([CHECKPOINT_NAMES, *listed_names]))


def is_own_plot(path: Path) -> bool:
    """Tells whether macft drew a plot. One may lie anywhere, so its record is in its own metadata.

    A legacy plot is known by its title, or by its place in a run.
    """
    if not path.is_file() or path.is_symlink() or path.stat().st_size > _MAX_PLOT_BYTES:
        return False
    content = path.read_bytes()
    if PLOT_MAKER.encode() in content or _LEGACY_PLOT_TITLE in content:
        return True
    if path.name != PLOT or b"Matplotlib version" not in content:
        return False
    record = run_record(path.parent)
    if record is None:
        return False
    return FILES not in record or record[FILES].get(PLOT) == checksum(content)


def changed_files(folder: Path, only: str = ".*") -> list[str]:
    """Returns the files that macft.json lists and that are gone or differ, of those that match the pattern `only`."""
    changed = []
    for name, recorded in _listed_checksums(folder).items():
        if re.fullmatch(only, name) and not _is_intact(folder / name, recorded):
            changed.append(name)
    return sorted(changed)


def refuse_damaged_weights(folder: Path) -> None:
    """Refuses a folder that macft wrote if its weights have changed. One from elsewhere has no checksums."""
    changed = changed_files(folder, r".*\.(safetensors|gguf)")
    if changed:
        raise MacftError(
            f"{folder / changed[0]} is not as macft wrote it: it is damaged, replaced or gone. Copy or export it "
            f"again. If you changed it on purpose, remove the entry {FILES!r} from the {METADATA} beside it."
        )


def unchanged(folder: Path, checksums: Checksums) -> set[str]:
    """Returns the names of the folder's files that match their checksums."""
    names = set()
    # Going by what is in the folder keeps a record from naming anything outside it.
    for name in file_names(folder):
        path = folder / name
        if name in checksums and not path.is_symlink() and _is_intact(path, checksums[name]):
            names.add(name)
    return names


def matching_files(folder: Path, pattern: str) -> set[str]:
    """Returns the names of the folder's files that match a regular expression. Links are left out."""
    return {name for name in file_names(folder) if re.fullmatch(pattern, name) and not (folder / name).is_symlink()}


def file_names(folder: Path) -> list[str]:
    """Lists a folder's files only as deep as macft writes, since it may hold a great many other things."""
    paths = list(folder.glob("*"))
    for subfolder in ("tensorboard", "additional_chat_templates", "*_Pooling", "*_Dense", TEACHER_LOGITS):
        paths += folder.glob(f"{subfolder}/*")
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _listed_checksums(folder: Path) -> Checksums:
    record = metadata_record(folder) or {}
    return record.get(FILES, {})


def _is_intact(path: Path, recorded: str | None) -> bool:
    if not path.is_file():
        return False
    return recorded is None or _cached_checksum(path) == recorded


def _cached_checksum(path: Path) -> str:
    """Returns a file's checksum. A large file's is cached, since a model's weights are checked at every load."""
    if path.stat().st_size < _MIN_BYTES_TO_CACHE_CHECKSUM:
        return file_checksum(path)
    entry = cached_for_file("file-checksums", path, lambda: {"checksum": file_checksum(path)})
    return entry["checksum"]


def _read_record(path: Path, *required_keys: str) -> JsonObject | None:
    if not path.is_file():
        return None
    try:
        record = read_json(path)
    except MacftError:
        return None
    if not all(key in record for key in ("format", *required_keys)):
        return None
    if not all(isinstance(record.get(key, {}), dict) for key in (FILES, "settings")):
        return None
    return record

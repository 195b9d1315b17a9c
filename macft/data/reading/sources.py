"""Resolves what `data.train` names: files, documents, a folder of splits, a data set on the Hub, or rows in memory."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from macft.data.documents.collection import DocumentFiles, files_named
from macft.data.documents.finding import is_macft_output
from macft.data.documents.formats import SUFFIXES, is_document
from macft.data.images.references import has_image_suffix
from macft.data.reading.columnar import table_rows
from macft.data.reading.document_sources import (
    document_rows,
    has_split_files,
    main_documents,
    notice_unread_documents,
    splits_of_documents,
    stands_for_documents,
)
from macft.data.reading.json_answers import with_json_answers
from macft.data.reading.readers import KINDS, kind_of, read_file
from macft.data.reading.rows import Row
from macft.data.reading.word_tables import joined_into_sentences
from macft.errors import MacftError, first_line, import_extra, listing, suggestion
from macft.models.hub import NETWORK_ERRORS
from macft.recipe import Data
from macft.recipe_files import ROWS_IN_MEMORY
from macft.recipe_sources import data_sources

Splits = dict[str, list[object]]
"""For `train`, `valid` and `test`, the parts that make up each. A part is a `Path`, `DocumentFiles` or a table."""
Part = TypeVar("Part")

_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "valid": "valid",
    "validation": "valid",
    "val": "valid",
    "dev": "valid",
    "eval": "valid",
    "test": "test",
    "testing": "test",
    # These are CoNLL-2003's names.
    "testa": "valid",
    "testb": "test",
}
_NOT_DATA = re.compile(r"\.|~\$|__MACOSX|(readme|licen[sc]e|notice|sources|dataset_infos?)\b", re.IGNORECASE)
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+(:[\w.-]+)?")
# A folder with at least this many images for each document may be images that are sorted by their labels.
_IMAGES_PER_DOCUMENT = 20

DEFAULT_SETTINGS = Data(train="")


@dataclass(frozen=True)
class FoundSource:
    """One entry of a list of sources, with its parts."""

    name: str
    """What the recipe calls it, or for a table in memory its place in the list."""
    repeat: float
    splits: Splits


@dataclass(frozen=True, eq=False)
class _NamedTable:
    """One of several tables. Its rows carry its name, by which their columns are recognised apart from the others'."""

    name: str
    table: object


def find_splits(source: object, settings: Data = DEFAULT_SETTINGS) -> Splits:
    """Finds the parts of each split of a source, or of a list of them. One with no splits of its own is all `train`."""
    return merged_splits(find_each_source(source, settings))


def find_each_source(setting: object, settings: Data) -> list[FoundSource]:
    """Finds the splits of each source that a setting lists. `settings` help to tell documents from files of rows."""
    entries = data_sources(setting)
    sources = []
    for number, (path, repeat) in enumerate(entries, 1):
        name = os.fspath(path) if isinstance(path, str | os.PathLike) else f"table {number}"
        splits = {split: list(parts) for split, parts in _splits_of(path, settings).items()}
        if len(entries) > 1:
            splits = {split: [_with_name(part, name) for part in parts] for split, parts in splits.items()}
        sources.append(FoundSource(name, repeat, splits))
    return sources


def merged_splits(sources: Sequence[FoundSource]) -> Splits:
    splits: Splits = {}
    for source in sources:
        for split, parts in source.splits.items():
            splits.setdefault(split, []).extend(parts)
    return splits


def unique_names(names: Sequence[str]) -> list[str]:
    """Shortens each path to its last part, or to as many as tell it from the others. Equal ones are numbered."""
    distinct = list(dict.fromkeys(names))
    short_names = {name: name for name in distinct}
    paths = {name: Path(name).parts for name in distinct if Path(name).is_absolute()}
    for length in range(max(map(len, paths.values()), default=0) - 1, 0, -1):
        endings = {name: "/".join(parts[-length:]) for name, parts in paths.items()}
        uses = Counter((short_names | endings).values())
        for name, ending in endings.items():
            if uses[ending] == 1 and len(paths[name]) > length:
                short_names[name] = ending

    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(short_names[name] if seen[name] == 1 else f"{short_names[name]} ({seen[name]})")
    return numbered


def local_files(source: object) -> list[Path]:
    """Returns the files that a source may be read from, without reading or fetching any."""
    paths = [Path(path).expanduser() for path, _ in data_sources(source) if isinstance(path, str | os.PathLike)]
    candidates = []
    for path in paths:
        candidates += _glob(path)
    candidates += paths
    for path in paths:
        data_files = list(_data_files(path).values()) if path.is_dir() else []
        candidates += data_files
        if not has_split_files(path, data_files):
            candidates += files_named(str(path)).files
    return [path for path in candidates if path.is_file()]


def choose_split(splits: Splits, *preferred: str) -> list[object]:
    """Returns the parts of the first of the `preferred` splits that the data has."""
    for split in preferred:
        if split in splits:
            return splits[split]
    raise MacftError(f"This data has no {preferred[0]} split, only {listing(splits)}. Name the file to use.")


def read_rows(parts: Sequence[object], settings: Data, every_row: bool = False) -> Iterator[Row]:
    """Yields the rows of a split's parts. See `read_file` for `every_row`."""
    for part in parts:
        if isinstance(part, Path) and settings.text_unit == "documents" and kind_of(part) == "text":
            part = files_named(str(part))
        if isinstance(part, DocumentFiles):
            yield from document_rows(part, settings)
            continue
        if isinstance(part, Path):
            rows = read_file(part, settings, every_row)
        elif isinstance(part, _NamedTable):
            rows = table_rows(part.table, part.name)
        else:
            rows = table_rows(part, "the table given")
        yield from with_json_answers(joined_into_sentences(rows), settings)


def _splits_of(path: object, settings: Data) -> Mapping[str, Sequence[object]]:
    """Finds the splits of one source, which is a name, a table, or a mapping from splits to tables."""
    if isinstance(path, str | os.PathLike):
        return _resolve(os.fspath(path), settings)
    if isinstance(path, Mapping) and path and all(_split_of(str(name)) for name in path):
        return _group_by_split({str(name): _repeatable(table) for name, table in path.items()})
    return {"train": [_repeatable(path)]}


def _with_name(part: object, name: str) -> object:
    """Names a table. Every other kind of part knows its files."""
    if isinstance(part, Iterable):
        return _NamedTable(name, part)
    return part


def _repeatable(table: object) -> object:
    """Returns an iterator as a list, since rows are read more than once."""
    if isinstance(table, Iterator):
        return list(table)
    return table


def _glob(pattern: Path) -> list[Path]:
    return [Path(match) for match in sorted(glob.glob(str(pattern)))]  # noqa: PTH207 (the pattern is absolute)


def _resolve(name: str, settings: Data) -> Mapping[str, Sequence[object]]:
    """Finds the splits of one file, folder, glob pattern or data set on the Hub."""
    path = Path(name).expanduser()
    if path.is_file():
        if is_document(path) and kind_of(path) != "text":
            return {"train": [files_named(name)]}
        return {"train": [path]}
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return _load_with_datasets("load_from_disk", str(path))
    if path.is_dir():
        return _splits_of_folder(path, settings)
    matches = _parts_matching(path, settings)
    if matches:
        return {"train": matches}
    if name == ROWS_IN_MEMORY:
        raise MacftError("This run's rows were given in Python. Give them again, or name a file.")
    if _HUB_ID.fullmatch(name) and not kind_of(path) and not is_document(path):
        return _load_with_datasets("load_dataset", *name.split(":"))

    neighbours = []
    if path.parent.is_dir():
        neighbours = [neighbour.name for neighbour in path.parent.iterdir()]
    raise MacftError(f"There is no file or folder {name}.{suggestion(path.name, neighbours)}")


def _data_files(folder: Path) -> dict[str, Path]:
    """Returns the data files in a folder and in its subfolders, by relative name."""
    files = {}
    paths = sorted([*folder.glob("*"), *folder.glob("*/*")])
    outputs = set(filter(is_macft_output, {path.parent for path in paths} - {folder}))
    for path in paths:
        if path.parent in outputs:
            continue
        relative = path.relative_to(folder)
        if path.is_file() and kind_of(path) and not any(map(_NOT_DATA.match, relative.parts)):
            files[str(relative)] = path
    return files


def _parts_matching(pattern: Path, settings: Data) -> Sequence[object]:
    """Returns the documents or the data files that a pattern matches."""
    matches = _glob(pattern)
    if kind_of(pattern) not in (None, "text"):  # It asks for files of rows.
        return matches
    data_files = [path for path in matches if path.is_file() and kind_of(path)]
    documents = files_named(str(pattern))
    if stands_for_documents(documents, data_files, True, settings):
        return [documents]
    notice_unread_documents(documents, matches)
    return matches


def _splits_of_folder(folder: Path, settings: Data) -> Mapping[str, Sequence[object]]:
    files = _data_files(folder)
    data_files = list(files.values())
    splits = _group_by_split(files)
    problem = _why_not_one_set(folder, splits)
    if not has_split_files(folder, data_files):
        documents = files_named(str(folder))
        if not data_files:
            return _images_or_documents(folder, documents, settings)
        if stands_for_documents(documents, data_files, problem is None, settings):
            return splits_of_documents(documents)
        notice_unread_documents(documents, [path for paths in splits.values() for path in paths])
    if problem:
        raise MacftError(problem)
    return splits


def _why_not_one_set(folder: Path, splits: Mapping[str, list[Path]]) -> str | None:
    for split, paths in splits.items():
        parents = {path.parent for path in paths}
        kinds = {kind_of(path) for path in paths}
        if len(parents) > 1 or len(kinds) > 1:
            names = listing((path.relative_to(folder) for path in paths), 4)
            return f"{folder} has {split} files that may not belong together: {names}. Name those to use."
    return None


def _images_or_documents(folder: Path, documents: DocumentFiles, settings: Data) -> Mapping[str, Sequence[object]]:
    """Finds the splits of a folder with no data files. Pictures beside documents are taken for their figures."""
    if not documents.files:
        return _labelled_images(folder)
    image_count = sum(map(has_image_suffix, documents.other_files))
    if settings.text_unit != "documents" and image_count >= _IMAGES_PER_DOCUMENT * len(main_documents(documents)):
        with suppress(MacftError):
            splits = _labelled_images(folder)
            notice_unread_documents(documents, [])
            return splits
    return splits_of_documents(documents)


def _labelled_images(folder: Path) -> Splits:
    """Makes rows of images that are sorted into a folder for each label, perhaps within a folder for each split."""
    rows_by_split: dict[str, list[dict[str, str]]] = {}
    for path in sorted([*folder.glob("*/*"), *folder.glob("*/*/*")]):
        *split_folder, label, _ = parts = path.relative_to(folder).parts
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
        if has_image_suffix(path) and not is_hidden:
            rows_by_split.setdefault("".join(split_folder), []).append({"image": str(path), "label": label})
    labels = {row["label"] for rows in rows_by_split.values() for row in rows}
    has_only_splits = all(not name or name.lower() in _SPLIT_WORDS for name in rows_by_split)
    if len(labels) < 2 or not has_only_splits or labels <= _SPLIT_WORDS.keys():
        raise MacftError(
            f"{folder} has no data files. They end in {listing(KINDS)}, and documents in {listing(SUFFIXES)}. For "
            "images, add a table that names them, or sort them into a folder for each label."
        )
    return _group_by_split(rows_by_split)


def _group_by_split(parts: Mapping[str, Part]) -> dict[str, list[Part]]:
    """Groups parts by the split in their names. Those that name none are `train`, unless another part is."""
    has_train = any(_split_of(name) == "train" for name in parts)
    default_split = None if has_train else "train"
    splits: dict[str, list[Part]] = {}
    for name, part in parts.items():
        split = _split_of(name) or default_split
        if split:
            splits.setdefault(split, []).append(part)
    return splits


def _split_of(name: str) -> str | None:
    """Returns the split that a name mentions last, if it mentions any."""
    for word in reversed(re.findall("[a-z]+", name.lower())):
        if word in _SPLIT_WORDS:
            return _SPLIT_WORDS[word]
    return None


def _load_with_datasets(loader: str, name: str, *config: str) -> Splits:
    """Opens a data set with the function of `datasets` that `loader` names."""
    datasets = import_extra("datasets", "data", f"{name} is not a local file. Opening it as a data set")
    failures: tuple[type[Exception], ...] = (
        *NETWORK_ERRORS,
        ValueError,
        RuntimeError,
        datasets.exceptions.DatasetsError,
    )
    try:
        dataset = getattr(datasets, loader)(name, *config)
    except failures as error:
        raise MacftError(f"{name} is neither a data file nor a data set that opens: {first_line(error)}") from error
    if isinstance(dataset, Mapping):
        return _group_by_split(dataset)
    return {"train": [dataset]}

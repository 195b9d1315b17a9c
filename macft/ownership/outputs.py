"""Puts a file or a folder in place, or removes one, without losing any file that macft did not write."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from macft.errors import MacftError, listing
from macft.files import drafted, flush_all, move_into_place, remove_atomically, replace_folder, staged
from macft.ownership import records
from macft.ownership.records import CONFIGS, LOADED_NAMES, METADATA, RUN


@dataclass(frozen=True)
class FileType:
    """A kind of file, known by its suffix or by its first bytes."""

    name: str
    """What messages call such a file."""
    suffixes: tuple[str, ...]
    magic: bytes | None = None
    """How such a file starts, under any name."""

    def describes(self, path: Path) -> bool:
        """Tells whether an existing file is of this type."""
        with path.open("rb") as file:
            if path.suffix.lower() in self.suffixes:
                return True
            return self.magic is not None and file.read(len(self.magic)) == self.magic


@dataclass(frozen=True)
class OutputFile:
    """A single file that the user names. With `overwrite`, it may replace any file of its type."""

    path: Path
    type: FileType
    overwrite: bool
    inputs: Sequence[Path] = ()
    """The command's inputs, which are never replaced."""
    flag: str = "--out"
    """The option that names the file, for messages."""
    is_own: Callable[[Path], bool] = lambda _: False
    """Tells whether macft wrote an existing file, which may then be replaced without `overwrite`."""

    def check(self) -> None:
        """Refuses if something is at the path that may not be replaced."""
        path = self.path
        advice = f"Choose another {self.flag}"
        if path.is_dir():
            raise MacftError(f"{path} is a folder. Name a file.")
        if not _exists(path):
            return
        if any(is_same(path, input_path) for input_path in self.inputs):
            raise MacftError(f"{path} is an input of this command, so even --overwrite will not replace it. {advice}.")
        if not path.is_file() or not self.type.describes(path):
            raise MacftError(
                f"{path} exists and is not {self.type.name}, so even --overwrite will not replace it. {advice}."
            )
        if not self.overwrite and not self.is_own(path):
            raise MacftError(f"{path} exists. {advice}, or add --overwrite.")

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields a draft to write, which then takes the file's place."""
        with staged(self.path) as draft:
            yield draft
            self.check()  # The work may have taken hours.


@dataclass(frozen=True)
class OutputFolder:
    """An export's folder. With `overwrite`, it replaces an earlier export's files, and any other files stay."""

    path: Path
    overwrite: bool
    inputs: Sequence[Path] = ()
    """The command's inputs, which may not lie in the folder."""

    def check(self) -> None:
        """Refuses if something is at the path that may not be replaced."""
        path = self.path
        if any(is_within(input_path, path) for input_path in self.inputs):
            raise MacftError(f"{path} holds the source, its base or the working folder. Choose another --out.")
        if not _exists(path) or is_empty_folder(path):
            return
        is_export = path.is_dir() and records.metadata_record(path) is not None and not (path / RUN).exists()
        if not is_export:
            raise MacftError(
                f"{path} exists and is not an earlier export, so even --overwrite will not replace it. "
                "Choose another --out."
            )
        if not self.overwrite:
            raise MacftError(f"{path} exists. Choose another --out, or add --overwrite.")

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields an empty draft folder to fill, which then takes the export's place."""
        with staged_folder(self.path) as draft:
            yield draft
            self.check()


@contextmanager
def staged_folder(
    target: Path, find_owned: Callable[[Path], set[str]] = records.owned_files, *, has_file_list: bool = False
) -> Iterator[Path]:
    """Yields an empty draft, to be filled with macft.json and more. It then replaces macft's files in `target`.

    `find_owned` says which files those are. The draft's files and their checksums are then listed in its macft.json.
    With `has_file_list` that is skipped, as for a copy of a folder whose macft.json lists them already.
    """
    target = target.resolve()
    with drafted(target) as draft:
        draft.mkdir()
        yield draft
        if not has_file_list:
            records.add_record(draft)
        old_names = find_owned(target)
        new_names = records.file_names(draft)
        refuse_clashes(target, [*new_names, *records.matching_files(target, LOADED_NAMES)], old_names)
        if not target.exists() or _holds_only(target, old_names):
            put_in_place = replace_folder if old_names else move_into_place
            put_in_place(draft, target)
            return
        flush_all(draft)  # It may be slow, or find the disk full, so it comes while the old files are still there.
        # Other files stay, so the folder cannot be swapped at once. The record comes first, so that after a kill it
        # covers what macft has put there. The config comes last, so that no loader opens a half-filled folder.
        remove_files(target, old_names - {METADATA}, keeps_folder=True)
        for name in sorted(new_names, key=lambda name: (name != METADATA, name in CONFIGS)):
            (target / name).parent.mkdir(exist_ok=True)
            move_into_place(draft / name, target / name)


def refuse_clashes(folder: Path, names: Iterable[str], owned_names: set[str]) -> None:
    """Refuses if the folder holds something under one of `names` that is not among macft's `owned_names`."""
    clashes = sorted(name for name in set(names) - owned_names if os.path.lexists(folder / name))
    if clashes:
        raise MacftError(
            f"{folder} holds {listing(clashes, 3)}, which macft did not write or which has changed since. "
            "Even --overwrite will not replace that: move it away, or choose another place."
        )


def remove_files(folder: Path, names: set[str], *, keeps_folder: bool = False) -> None:
    """Removes these files, and the folder too if it holds nothing else."""
    if not names:
        return
    if not keeps_folder and not folder.is_symlink() and _holds_only(folder, names):
        remove_atomically(folder)
        return
    # The config goes first and the record last, which is the reverse of how they came.
    for name in sorted(names, key=lambda name: (name in (METADATA, RUN), name not in CONFIGS)):
        (folder / name).unlink()
    parents = {(folder / name).parent for name in names}
    if keeps_folder:
        parents.discard(folder)
    for parent in sorted(parents, reverse=True):
        with suppress(OSError):  # It still holds something.
            parent.rmdir()


def is_same(first: Path, second: Path) -> bool:
    """Tells whether two paths are one file. Names would not do: a Mac's disk ignores case, and there are links."""
    try:
        return first.samefile(second)
    except OSError:
        return False


def is_within(path: Path, folder: Path) -> bool:
    """Tells whether the path is the folder or lies in it, by its name or behind a link."""
    with_links = Path(os.path.abspath(path))  # noqa: PTH100 (it drops ".." and keeps links)
    resolved = path.resolve()
    ancestors = [with_links, *with_links.parents, resolved, *resolved.parents]
    return any(is_same(ancestor, folder) for ancestor in ancestors)


def is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _holds_only(folder: Path, names: set[str]) -> bool:
    subfolders = {name.partition("/")[0] for name in names if "/" in name}
    paths = [path for path in folder.iterdir() if path.name not in subfolders or path.is_symlink()]
    for subfolder in subfolders:
        paths += folder.glob(f"{subfolder}/*")
    return names == {path.relative_to(folder).as_posix() for path in paths}


def _exists(path: Path) -> bool:
    return path.is_symlink() or path.exists()  # Unlike os.path.lexists, this reports a name that is too long.

"""Putting a file or a folder in place, and removing one, at the cost of nothing but macft's own files."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from macft.errors import MacftError, listing
from macft.files import drafted, move_into_place, remove_at_once, staged
from macft.ownership.records import (
    CONFIGS,
    LOADED_NAMES,
    METADATA,
    RUN,
    add_record,
    file_names,
    matching,
    metadata_record,
    own_files,
)


@dataclass(frozen=True)
class FileType:
    name: str
    suffixes: tuple[str, ...]
    magic: bytes | None = None
    """How such a file starts, under any name."""

    def describes(self, path: Path) -> bool:
        with path.open("rb") as file:
            return path.suffix.lower() in self.suffixes or file.read(len(self.magic or b"")) == self.magic


@dataclass(frozen=True)
class OutputFile:
    """A single file that the user names. With `overwrite`, any file of its type may give way to it."""

    path: Path
    type: FileType
    overwrite: bool
    inputs: Sequence[Path] = ()
    flag: str = "--out"
    is_own: Callable[[Path], bool] = lambda _: False
    """Whether an existing file is macft's own, to replace unasked."""

    def check(self) -> None:
        path, advice = self.path, f"Choose another {self.flag}"
        if path.is_dir():
            raise MacftError(f"{path} is a folder. Name a file.")
        if not _exists(path):
            return
        if any(is_same(path, given) for given in self.inputs):
            raise MacftError(f"{path} is an input of this command, so even --overwrite will not replace it. {advice}.")
        if not path.is_file() or not self.type.describes(path):
            raise MacftError(
                f"{path} exists and is not {self.type.name}, so even --overwrite will not replace it. {advice}."
            )
        if not self.overwrite and not self.is_own(path):
            raise MacftError(f"{path} exists. {advice}, or add --overwrite.")

    @contextmanager
    def staged(self) -> Iterator[Path]:
        with staged(self.path) as draft:
            yield draft
            self.check()  # The work may have taken hours.


@dataclass(frozen=True)
class OutputFolder:
    """An export's folder. With `overwrite`, an earlier export gives way to it, and other files stay."""

    path: Path
    overwrite: bool
    inputs: Sequence[Path] = ()

    def check(self) -> None:
        path = self.path
        if any(is_within(given, path) for given in self.inputs):
            raise MacftError(f"{path} holds the source, its base or the working folder. Choose another --out.")
        if not _exists(path) or (path.is_dir() and not any(path.iterdir())):
            return
        if not path.is_dir() or metadata_record(path) is None or (path / RUN).exists():
            raise MacftError(
                f"{path} exists and is not an earlier export, so even --overwrite will not replace it. "
                "Choose another --out."
            )
        if not self.overwrite:
            raise MacftError(f"{path} exists. Choose another --out, or add --overwrite.")

    @contextmanager
    def staged(self) -> Iterator[Path]:
        with staged_folder(self.path) as draft:
            yield draft
            self.check()


@contextmanager
def staged_folder(
    target: Path, own: Callable[[Path], set[str]] = own_files, *, is_recorded: bool = False
) -> Iterator[Path]:
    """Yields an empty draft, to be filled with macft.json and more. It takes the place of macft's files in `target`.

    The draft's files are then listed in its macft.json, unless it `is_recorded` already, as a copy is.
    """
    target = target.resolve()
    with drafted(target) as draft:
        draft.mkdir()
        yield draft
        if not is_recorded:
            add_record(draft)
        old, new = own(target), file_names(draft)
        refuse_clashes(target, [*new, *matching(target, LOADED_NAMES)], old)
        if not target.exists() or old == {path.name for path in target.iterdir()}:
            remove_files(target, old)
            move_into_place(draft, target)
            return
        # Other files stay, so the folder cannot be swapped at once. After a kill at any point, its record still
        # covers what macft has put there, and without a config nothing takes it for whole.
        remove_files(target, old - {METADATA}, keeps_folder=True)
        for name in sorted(new, key=lambda name: (name != METADATA, name in CONFIGS)):
            (target / name).parent.mkdir(exist_ok=True)
            move_into_place(draft / name, target / name)


def refuse_clashes(folder: Path, names: Iterable[str], own: set[str]) -> None:
    """Refuses if a file that is not macft's has one of the names."""
    clashes = sorted({name for name in names if name not in own and os.path.lexists(folder / name)})
    if clashes:
        raise MacftError(
            f"{folder} holds {listing(clashes, 3)}, which macft did not write or which has changed since. "
            "Even --overwrite will not replace that: move it away, or choose another place."
        )


def remove_files(folder: Path, names: set[str], *, keeps_folder: bool = False) -> None:
    """Removes these files, and the folder too if it holds nothing else."""
    if not names:
        return
    if not keeps_folder and not folder.is_symlink() and names == {path.name for path in folder.iterdir()}:
        remove_at_once(folder)
        return
    for name in sorted(names, key=lambda name: (name in (METADATA, RUN), name not in CONFIGS)):
        (folder / name).unlink()
    for emptied in sorted({(folder / name).parent for name in names}, reverse=True):
        if emptied != folder or not keeps_folder:
            with suppress(OSError):
                emptied.rmdir()


def is_same(first: Path, second: Path) -> bool:
    """By identity: a Mac's disk ignores case, and links give a file other names."""
    try:
        return first.samefile(second)
    except OSError:
        return False


def is_within(path: Path, folder: Path) -> bool:
    """Whether the path is the folder, or lies in it, by its name or behind a link."""
    spellings = (Path(os.path.abspath(path)), path.resolve())  # noqa: PTH100 (it drops ".." and keeps links)
    return any(is_same(place, folder) for spelling in spellings for place in (spelling, *spelling.parents))


def _exists(path: Path) -> bool:
    return path.is_symlink() or path.exists()  # Unlike os.path.lexists, this reports a name that is too long.

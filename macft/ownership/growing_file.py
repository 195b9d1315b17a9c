"""An output that grows over a long job, and that a later command can carry on with after a kill at any moment.

A hidden record beside the file is its write-ahead log. Before each addition, it is replaced by one with the checksum
of what the file holds, the text that is about to be added, and the caller's state. So the file is macft's if it is
that content followed by some start of that text, and anything else is an edit of the user's.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

from macft.errors import MacftError
from macft.files import encoded, flush, read_json, write_error, write_json
from macft.json_types import JsonObject
from macft.ownership.outputs import is_same, refuse_clashes

_FORMAT = 1
_RECORD_TYPES = {"format": int, "size": int, "checksum": str, "addition": str, "state": dict}


class GrowingFile:
    """Use `growing_file` to open one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state: JsonObject | None = None
        """What came with the last addition. It is None if there is no file yet."""
        self._record_path = _beside(path, "json")
        self._digest = xxhash.xxh3_128()
        self._size = 0
        self._starts_over = False

        record = self._read_record()
        if path.exists():
            self._recover(record)

    def start_over(self) -> None:
        """Has the next addition replace the file. Until then, it stays as it is."""
        self.state = None
        self._starts_over = True

    def add(self, text: str, state: JsonObject) -> None:
        """Appends a text and stores the state that goes with it. A kill leaves both or neither for the next command."""
        try:
            self._refuse_if_touched()
            if self._starts_over:
                self.path.unlink(missing_ok=True)
                self._digest.reset()
                self._size = 0
                self._starts_over = False
            self.state = state
            self._write_record(text)
            self._append(encoded(text))
        except OSError as error:
            raise write_error(self.path, error) from error

    def _write_record(self, addition: str) -> None:
        record = {"format": _FORMAT, "size": self._size, "checksum": self._digest.hexdigest()}
        write_json(self._record_path, record | {"addition": addition, "state": self.state})

    def _read_record(self) -> JsonObject | None:
        if not os.path.lexists(self._record_path):
            return None
        with suppress(MacftError):
            record = read_json(self._record_path)
            has_all_keys = all(isinstance(record.get(key), kind) for key, kind in _RECORD_TYPES.items())
            if has_all_keys and record["format"] == _FORMAT:
                return record
        raise MacftError(f"{self._record_path} is damaged, or is not macft's. Move it away, or choose another --out.")

    def _recover(self, record: JsonObject | None) -> None:
        """Checks that the file is as macft left it, and completes an addition that a kill cut short."""
        if not record:
            raise MacftError(
                f"{self.path} exists, and this command has no record of writing it, so even --overwrite will not "
                "replace it. Move it away, or choose another --out."
            )
        content = self.path.read_bytes()
        size = record["size"]
        addition = encoded(record["addition"])
        if xxhash.xxh3_128_hexdigest(content[:size]) != record["checksum"] or not addition.startswith(content[size:]):
            raise self._edited_error()
        self._digest.update(content)
        self._size = len(content)
        self.state = record["state"]
        if addition:
            self._append(addition[len(content) - size :])

    def _append(self, content: bytes) -> None:
        with self.path.open("ab") as file:
            file.write(content)
        flush(self.path)
        self._digest.update(content)
        self._size += len(content)
        self._write_record("")  # Otherwise, a user who deletes the last rows would get them back.

    def _refuse_if_touched(self) -> None:
        size = self.path.stat().st_size if self.path.exists() else 0
        if size != self._size:
            raise self._edited_error()

    def _edited_error(self) -> MacftError:
        return MacftError(
            f"{self.path} has been edited since macft wrote it, so macft will neither add to it nor replace it. "
            "Use it as it is, move it away, or choose another --out."
        )


@contextmanager
def growing_file(path: Path, inputs: Sequence[Path]) -> Iterator[GrowingFile]:
    """Opens a file that is new or macft's own, and keeps other processes out of it for the length of the block."""
    if path.is_dir():
        raise MacftError(f"{path} is a folder. Name a file.")
    if path.exists() and any(is_same(path, input_path) for input_path in inputs):
        raise MacftError(f"{path} is an input of this command. Choose another --out.")
    if path.is_symlink():
        path = path.resolve()

    lock_path = _beside(path, "lock")
    if lock_path.is_symlink() or (lock_path.is_file() and lock_path.stat().st_size):  # Locking would empty it.
        refuse_clashes(path.parent, [lock_path.name], set())
    lock = FileLock(lock_path, timeout=0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise MacftError(f"Another command is writing {path} now. Stop that one, or choose another --out.") from None
    except OSError as error:
        raise write_error(path, error) from error
    try:
        yield GrowingFile(path)
    finally:
        with suppress(OSError):  # Windows cannot remove a file that is open.
            lock_path.unlink()
        lock.release()


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.macft.{suffix}")

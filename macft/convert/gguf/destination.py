"""An export to a single .gguf file, with its Modelfile and any adapter beside it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from macft.convert.gguf.modelfile import is_own_modelfile
from macft.convert.gguf.pair import adapter_beside, has_own_adapter
from macft.errors import MacftError
from macft.files import drafted, move_into_place
from macft.ownership.outputs import FileType, OutputFile, refuse_clashes

_GGUF = FileType("a GGUF file", (".gguf",))


class GgufFile:
    def __init__(
        self, path: Path, overwrite: bool, inputs: Sequence[Path], *, has_modelfile: bool, has_adapter: bool
    ) -> None:
        self._file = OutputFile(path, _GGUF, overwrite, inputs)
        self._has_modelfile, self._has_adapter = has_modelfile, has_adapter

    def check(self) -> None:
        self._file.check()
        if self._has_modelfile:
            self._modelfile()
        if self._has_adapter and not self._has_own_adapter():
            refuse_clashes(self._file.path.parent, [adapter_beside(self._file.path).name], set())

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields a folder in which to write and check the files."""
        path = self._file.path
        with drafted(path) as folder:
            folder.mkdir()
            yield folder
            self.check()
            if self._has_own_adapter():  # It goes before its record does, and comes after the new one.
                adapter_beside(path).unlink()
            if (folder / "Modelfile").exists():
                move_into_place(folder / "Modelfile", self._modelfile())
            elif self._has_modelfile:  # Any that is there was written for the model that this one replaces.
                self._modelfile().unlink(missing_ok=True)
            move_into_place(folder / path.name, path)
            if self._has_adapter:
                move_into_place(adapter_beside(folder / path.name), adapter_beside(path))

    def _has_own_adapter(self) -> bool:
        return has_own_adapter(self._file.path) and not adapter_beside(self._file.path).is_symlink()

    def _modelfile(self) -> Path:
        """`Modelfile`, or a name of this file's own where that one is taken."""
        path, overwrite = self._file.path, self._file.overwrite
        usual, named = path.with_name("Modelfile"), path.with_suffix(".Modelfile")
        for place in (usual, named):
            if not os.path.lexists(place) or (overwrite and is_own_modelfile(place, path.name)):
                return place
        if not is_own_modelfile(named, path.name):
            refuse_clashes(path.parent, [named.name], set())
        raise MacftError(f"{named} exists. Choose another --out, or add --overwrite.")

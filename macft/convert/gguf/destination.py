"""The destination of an export to a single .gguf file, which has its Modelfile, adapter and projector beside it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from macft.convert.gguf.file_names import COMPANIONS, Companion
from macft.convert.gguf.ollama import MODELFILE, adds_adapter_to, is_unedited_modelfile
from macft.errors import MacftError
from macft.files import drafted, flush_all, move_into_place
from macft.notices import notice
from macft.ownership.outputs import FileType, OutputFile, refuse_clashes

_GGUF = FileType("a GGUF file", (".gguf",))


class GgufFileDestination:
    """A `Destination` in a folder of the user's. Of the files beside it, only those that macft wrote are replaced."""

    def __init__(
        self,
        path: Path,
        overwrite: bool,
        protected_paths: Sequence[Path],
        *,
        has_modelfile: bool = False,
        companions: Sequence[Companion] = (),
    ) -> None:
        self._file = OutputFile(path, _GGUF, overwrite, protected_paths)
        self._has_modelfile = has_modelfile
        self._companions = companions

    def check(self) -> None:
        """Refuses a place where the file, or one that goes with it, would replace something that it may not."""
        path = self._file.path
        self._file.check()
        if self._has_modelfile:
            self._choose_modelfile_path()
        for companion in self._companions:
            if not self._is_from_earlier_export(companion):
                refuse_clashes(path.parent, [companion.beside(path).name], set())

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields an empty draft folder. Its files are put in place if the block ends without an error."""
        path = self._file.path
        with drafted(path) as draft_folder:
            draft_folder.mkdir()
            yield draft_folder
            flush_all(draft_folder)  # It may be slow, or find the disk full, so it comes before any file is changed.
            self.check()

            # Only the model's header shows that a companion is macft's. So the old ones go before the old model
            # does, and the new ones come after the new model.
            for companion in COMPANIONS:
                if self._is_from_earlier_export(companion):
                    companion.beside(path).unlink()
            self._replace_modelfile(draft_folder / MODELFILE)
            draft_file = draft_folder / path.name
            move_into_place(draft_file, path)
            for companion in self._companions:
                move_into_place(companion.beside(draft_file), companion.beside(path))

    def _replace_modelfile(self, draft: Path) -> None:
        """Puts the draft in place if there is one, and removes any other that macft wrote for the earlier model."""
        target = None
        if draft.exists():
            target = self._choose_modelfile_path()
            move_into_place(draft, target)
        if not self._file.overwrite:
            return
        model_name = self._file.path.name
        for candidate in self._modelfile_paths:
            if candidate == target:
                continue
            if is_unedited_modelfile(candidate, model_name) and not candidate.is_symlink():
                candidate.unlink()
            elif adds_adapter_to(candidate, model_name):
                notice(f"{candidate} has been edited, so it stays. Its ADAPTER line was for the earlier export.")

    @property
    def _modelfile_paths(self) -> tuple[Path, Path]:
        """`Modelfile`, and `NAME.Modelfile` for where that is taken."""
        path = self._file.path
        return path.with_name(MODELFILE), path.with_suffix(f".{MODELFILE}")

    def _is_from_earlier_export(self, companion: Companion) -> bool:
        """Tells whether an earlier export to this path left such a file, which macft may therefore remove."""
        path = self._file.path
        return companion.matches(path) and not companion.beside(path).is_symlink()

    def _choose_modelfile_path(self) -> Path:
        """Returns `Modelfile`, or `NAME.Modelfile` if that is taken. Refuses if both are."""
        path = self._file.path
        _, fallback = self._modelfile_paths
        for candidate in self._modelfile_paths:
            if not os.path.lexists(candidate):
                return candidate
            if self._file.overwrite and is_unedited_modelfile(candidate, path.name):
                return candidate
        if not is_unedited_modelfile(fallback, path.name):
            refuse_clashes(path.parent, [fallback.name], set())
        raise MacftError(f"{fallback} exists. Choose another --out, or add --overwrite.")

"""Runs a distillation's teacher before the student is loaded, and keeps what it computes in the run folder."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from macft.adapters.adapter import Tensors
from macft.backends.choice import choose_device
from macft.backends.process_group import ProcessGroup, broadcast
from macft.cache import cache_folder
from macft.data.teacher_logits import Part
from macft.files import drafted, link_or_copy, staged
from macft.inference.teacher.parts import PartStore, open_part, write_part
from macft.inference.teacher.passes import TeacherPasses
from macft.inference.teacher.plan import TeacherPlan
from macft.models.weights.tensor_files import DiskError
from macft.ownership.records import TEACHER_LOGITS
from macft.runs.folder import RunFolder
from macft.training.setup import Setup


@contextmanager
def taught(
    setup: Setup, fingerprint: str, folder: RunFolder | None, other_runs: Sequence[Path], process_group: ProcessGroup
) -> Iterator[Setup]:
    """Yields the setup with the teacher's answers and logits in its examples. The teacher is unloaded by then.

    Whatever the run folder or one of `other_runs` holds already is not computed again.
    """

    def make_plan() -> TeacherPlan:
        return setup.plan_teacher(choose_device(setup.recipe.machine))

    with _part_store(folder, other_runs, process_group) as store:
        with closing(TeacherPasses(make_plan, fingerprint, setup.model, store, process_group)) as passes:
            answered = [passes.with_answers(split, setup.answer_settings) for split in setup.teacher_splits]
            splits = [passes.with_logits(split) for split in answered]
        if folder:
            folder.remove_teacher_logits(keep=passes.part_names)
        yield setup.with_examples(*splits)


@contextmanager
def _part_store(folder: RunFolder | None, other_runs: Sequence[Path], group: ProcessGroup) -> Iterator[PartStore]:
    first_ranks_folder = broadcast(group, str(folder.path / TEACHER_LOGITS) if folder else "")
    if folder:
        yield _RunStore(folder, [folder.output, *other_runs])
        return
    with drafted(cache_folder() / TEACHER_LOGITS) as scratch:
        yield _ScratchStore(Path(first_ranks_folder), scratch)


class _RunStore(PartStore):
    """Keeps parts in the run folder. One that another run has is linked into it, and then takes no more disk."""

    def __init__(self, folder: RunFolder, other_runs: Sequence[Path]) -> None:
        super().__init__([folder.path / TEACHER_LOGITS])
        self._folder = folder
        self._other_runs = [run for run in other_runs if run != folder.path]

    def find(self, name: str) -> Part | None:
        part = super().find(name)
        if part:
            return part
        for run in self._other_runs:
            if open_part(run / TEACHER_LOGITS / name):
                with self._folder.staged_teacher_logits(name) as draft:
                    link_or_copy(run / TEACHER_LOGITS / name, draft)
                return super().find(name)
        return None

    def add(self, name: str, arrays: Tensors) -> Part:
        with self._folder.staged_teacher_logits(name) as draft:
            write_part(draft, name, arrays)
        return _read_back(self._folder.path / TEACHER_LOGITS / name)


class _ScratchStore(PartStore):
    """Serves a rank that has no run folder. It reads rank 0's files if it sees them, and otherwise keeps copies."""

    def __init__(self, first_ranks_folder: Path, scratch: Path) -> None:
        super().__init__([first_ranks_folder])
        self._scratch = scratch

    def add(self, name: str, arrays: Tensors) -> Part:
        with staged(self._scratch / name) as draft:
            write_part(draft, name, arrays)
        return _read_back(self._scratch / name)


def _read_back(path: Path) -> Part:
    part = open_part(path)
    if part is None:
        raise DiskError(path, "it is not as it was written")
    return part

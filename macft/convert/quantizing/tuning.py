"""Tuning the rounded matrices' scales and biases, so that the whole model's logits match the tuned model's.

The student streams its blocks from the rounded matrices' files. Each block's gradient goes to its files as soon as the
backward pass has it, so there is no optimizer state in memory.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from macft.backends.probes import ScaleGradientProbe
from macft.convert.quantizing.steps import Steps
from macft.convert.quantizing.store import RoundedMatrix
from macft.data.batching.objectives import KlDivergence, TopTokens
from macft.data.examples import Examples
from macft.notices import tracked
from macft.runtime.engine import Engine, LocalBatch
from macft.tasks.sft import Supervised
from macft.tasks.task import StepBatch

# The first step goes as far as would remove this share of its loss, if the loss were linear. Later ones go less far.
_FIRST_SHARE_OF_LOSS = 0.5
_MAX_STEP = 0.25  # In units of a matrix's rounding error.
_NEGLIGIBLE_DIVERGENCE = 1e-4
_FLOAT16_LOSS_SCALE = 1024.0
# A row or a column whose gradient is below this share of the matrix's is not amplified further.
_GRADIENT_FLOOR = 0.1


class _Imitation(Supervised):
    """Minimises the mean KL divergence from the teacher's top tokens, which it has for each example."""

    def __init__(self, teacher: Mapping[int, TopTokens]) -> None:
        self._teacher = teacher

    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> KlDivergence:
        return KlDivergence.from_teacher(self.top_tokens(micro_batch), 1 / self.positions(step), padded_size)

    def top_tokens(self, indices: Sequence[int]) -> TopTokens:
        return TopTokens.concatenate([self._teacher[index] for index in indices])

    def positions(self, indices: Sequence[int]) -> int:
        return sum(len(self._teacher[index].tokens) for index in indices)


class ScaleTuner:
    """Tunes the `matrices`, by their names, which the `student` reads its weights from."""

    def __init__(
        self, student: Engine, matrices: Mapping[str, RoundedMatrix], steps: Steps, teacher: Mapping[int, TopTokens]
    ) -> None:
        self._student = student
        self._matrices = {name: matrix for name, matrix in matrices.items() if matrix.rounding_error}
        self._steps = steps
        self._task = _Imitation(teacher)
        self._loss_scale = _FLOAT16_LOSS_SCALE if student.device.dtype == "float16" else 1.0
        self._slopes: dict[str, float] = {}
        """For each matrix, how fast the scaled loss falls along its direction."""

    def tune(self) -> tuple[float, float]:
        """Returns the KL divergence on the held-out examples, before and after. It undoes tuning that did not help."""
        before = self._held_out_divergence()
        if before < _NEGLIGIBLE_DIVERGENCE or not self._matrices:
            return before, before
        num_steps = len(self._steps.tuning)
        for number, indices in enumerate(tracked(self._steps.tuning, num_steps, "Tuning the scales")):
            self._step(indices, _FIRST_SHARE_OF_LOSS * (1 - number / num_steps))

        after = self._held_out_divergence()
        if after < before:
            return before, after
        for matrix in self._matrices.values():
            matrix.has_moved = False
        return before, before

    def _step(self, indices: list[int], share_of_loss: float) -> None:
        """Takes a step of Polyak's size. The best loss is known to be near 0, so no learning rate has to be chosen."""
        loss, slope = self._find_directions(indices)
        if not (loss > 0 and 0 < slope < math.inf):
            return
        step_size = min(share_of_loss * loss / slope, _MAX_STEP)
        for name in self._slopes:
            self._matrices[name].pending_step = step_size

    def _find_directions(self, indices: list[int]) -> tuple[float, float]:
        """Gives each matrix its direction. Returns the loss, and how fast it falls along all of them together."""
        student = self._student
        batch = LocalBatch(StepBatch(self._task, self._steps.examples, indices), indices)
        shapes = {name: matrix.scales_shape for name, matrix in self._matrices.items()}
        while True:
            self._slopes = {}
            student.model_runner.reread_streamed()
            with student.model_runner.probed(ScaleGradientProbe(shapes, self._consume)):
                loss = student.compute_gradient(batch, self._loss_scale)["loss"]
            student.zero_grad()
            slope = sum(self._slopes.values()) / self._loss_scale
            if math.isfinite(loss + slope):
                return loss, slope
            if math.isfinite(loss) and self._loss_scale > 1:
                self._loss_scale /= 4
            elif not student.upcast():
                return loss, slope

    def _consume(self, _index: int, gradients: dict[str, np.ndarray]) -> None:
        for name, gradient in gradients.items():
            matrix = self._matrices[name]
            if not np.isfinite(gradient).all():
                self._slopes[name] = math.nan
                continue
            # A scale turns about the group's center. About the bias, it would move all of the group the same way.
            gradient[0] -= matrix.grid.middle_code * gradient[1]
            gradient *= matrix.units
            direction = -_normalized(gradient)
            self._slopes[name] = -float(np.vdot(direction, gradient))
            matrix.set_direction(direction)

    def _held_out_divergence(self) -> float:
        student = self._student
        indices = self._steps.held_out

        def divergence() -> np.ndarray:
            student.model_runner.reread_streamed()
            total = 0.0
            for micro_batch, outputs in student.task_outputs(self._task, self._steps.examples, indices):
                total -= np.sum(self._task.top_tokens(micro_batch).entropies + outputs[:, 0], dtype=np.float64)
            return np.array(total / self._task.positions(indices))

        return float(student.retry_on_overflow(lambda: student.retry_on_oom(divergence)))


def _normalized(gradient: np.ndarray) -> np.ndarray:
    """Divides a gradient, (2, ..., rows, groups), by the size of its rows and of its columns, as Adafactor does."""
    largest = np.abs(gradient).max()
    if not largest:
        return gradient
    normalized = gradient / largest
    for axes in ((0, -1), (0, -2)):
        mean_squares = np.square(normalized).mean(axis=axes, keepdims=True)
        normalized /= np.sqrt(mean_squares + _GRADIENT_FLOOR**2 * mean_squares.mean())
    return normalized

"""Rounding a merged matrix so that its outputs, rather than its weights, stay near the tuned model's.

An error `e` in a row changes that output by `e @ H @ e` in the mean square, where `H` is the Hessian: the second moment
of the matrix's inputs. It is kept only within spans of neighbouring inputs, which bounds the time and the memory.

In shapes, a `batch` is one span of one expert, and `width` is a span's number of inputs. All of it is NumPy.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from macft.backends.probes import InputMoments
from macft.convert.quantizing.grid import Grid
from macft.models.weights.quantization import Weight, as_float32

_MAX_SPAN_WIDTH = 1024
_MAX_HESSIAN_VALUES = 1 << 24  # For one matrix. A stack of many experts gets narrower spans.

# The Hessian's diagonal is raised by this share of its typical value, and by more where few tokens were seen.
_DAMPING = 0.01
_DAMPING_PER_INPUT_PER_TOKEN = 0.1
_FLOAT32_DAMPING = 1e-4  # Of each value itself. Some inputs are 1,000 times the rest, and their sums are float32.
# Error feedback counts on the biases for this much of what they can do. All of it would leave the Hessian singular.
_SHARE_LEFT_TO_BIASES = 0.99
# An update of less than this many steps never adds up to a change of code, so it is rounded stochastically instead.
_MIN_ERROR_FOR_FEEDBACK = 0.05
# That is done for a share of the update, and the scales carry the rest. Its noise grows with the update, and the harm
# of losing the update with its square. So a faint update gets a smaller share.
_MAX_STOCHASTIC_SHARE = 0.75
_STOCHASTIC_SHARE_PER_STEP = 100
_TINY = 1e-30
_SCALE_RIDGE = 0.01  # For a group whose codes are all the same, where the scale and the bias do the same.
_MAX_UPDATE_BOOST = 3.0
_COLUMNS_AT_ONCE = 32


def hessian_shape(shape: tuple[int, ...], grid: Grid) -> tuple[int, int, int, int]:
    """Returns the shape of `InputMoments.grams` for a matrix of (..., outputs, inputs)."""
    num_experts = math.prod(shape[:-2])
    inputs = shape[-1]
    max_width = min(_MAX_SPAN_WIDTH, _MAX_HESSIAN_VALUES // (num_experts * inputs))
    num_groups = inputs // grid.group_size
    num_spans = math.ceil(num_groups / max(1, max_width // grid.group_size))
    width = math.ceil(num_groups / num_spans) * grid.group_size
    return num_experts, num_spans, width, width


class Hessian:
    """A matrix's damped Hessian, and the factors of it that rounding needs."""

    def __init__(self, moments: InputMoments, grid: Grid) -> None:
        _, self.num_spans, self.width, _ = moments.grams.shape
        num_batches = len(moments.grams) * self.num_spans
        num_groups = self.width // grid.group_size
        grams = moments.grams.reshape(num_batches, self.width, self.width)

        self.by_group = np.zeros((num_batches, self.width, num_groups), np.float32)
        """`H`, summed over the columns of each group."""
        self.bias_fit = np.zeros_like(self.by_group)
        """Times a row's errors, it gives the change of the biases that best makes up for them."""
        self.beyond_biases = np.empty_like(grams)
        """What is left of `H` after that change: its Schur complement."""
        self.order = np.empty((num_batches, self.width), np.intp)
        """The order in which the columns are rounded, the weightiest first."""
        self.feedback = np.empty_like(grams)
        """In that order, the share of each earlier column's error (last axis) that a column takes on."""

        for batch, gram in enumerate(grams):
            hessian = _damped(gram, moments.token_counts[batch // self.num_spans])
            explained = np.zeros_like(hessian)
            if not grid.is_symmetric:
                by_group = hessian.reshape(self.width, num_groups, -1).sum(axis=2)
                between_groups = by_group.reshape(num_groups, -1, num_groups).sum(axis=1)
                bias_fit = np.linalg.solve(between_groups, by_group.T).T
                explained = bias_fit @ by_group.T
                self.by_group[batch] = by_group
                self.bias_fit[batch] = bias_fit
            self.beyond_biases[batch] = hessian - explained
            self.order[batch], self.feedback[batch] = _feedback_factors(hessian - _SHARE_LEFT_TO_BIASES * explained)

    def split(self, values: np.ndarray, per_value: int = 1) -> np.ndarray:
        """Maps (experts, rows, inputs / per_value) to (batches, rows, width / per_value), padded with zeros."""
        num_experts, num_rows, num_columns = values.shape
        width = self.width // per_value
        padded = np.pad(values, ((0, 0), (0, 0), (0, self.num_spans * width - num_columns)))
        return padded.reshape(num_experts, num_rows, self.num_spans, width).swapaxes(1, 2).reshape(-1, num_rows, width)

    def joined(self, values: np.ndarray, num_columns: int) -> np.ndarray:
        """Undoes `split`."""
        _, num_rows, width = values.shape
        by_row = values.reshape(-1, self.num_spans, num_rows, width).swapaxes(1, 2)
        return by_row.reshape(len(by_row), num_rows, -1)[..., :num_columns]


def _damped(gram: np.ndarray, token_count: int) -> np.ndarray:
    """Returns a span's Hessian in float64, scaled so that a typical value of its diagonal is 1."""
    typical = float(np.sqrt(gram.diagonal()).mean()) ** 2
    if not typical:  # No token reached this expert.
        return np.eye(len(gram))
    hessian = gram.astype(np.float64) / typical
    damping = _DAMPING + _DAMPING_PER_INPUT_PER_TOKEN * len(gram) / token_count
    np.fill_diagonal(hessian, hessian.diagonal() * (1 + _FLOAT32_DAMPING) + damping)
    return hessian


def _feedback_factors(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `Hessian.order` and `Hessian.feedback` for one span.

    With `H = R @ R.T` and `R` upper triangular, a row's cost is the sum of squares of `e @ R`. Its term i depends only
    on the errors up to column i, so that column is rounded to make it least. This is GPTQ, without inverting `H`.
    """
    order = np.argsort(-hessian.diagonal(), kind="stable")
    backward = order[::-1]
    upper = np.linalg.cholesky(hessian[np.ix_(backward, backward)])[::-1, ::-1]
    return order, (upper / upper.diagonal()).T


@dataclass(frozen=True)
class Rows:
    """Some rows of a matrix, or some of its experts. Each array is (experts, rows, inputs)."""

    tuned: np.ndarray
    """The merged values, in float32."""
    untuned: Weight
    """The base that the adapter was merged into."""
    original: np.ndarray | None = None
    """The values that `untuned` was quantized from, if rounding is to start from them."""


class RoundedRows(NamedTuple):
    codes: np.ndarray
    """uint8 (experts, rows, inputs)"""
    scales: np.ndarray
    """float32 (experts, rows, groups), for `Grid.stored`."""
    centers: np.ndarray
    """float32 (experts, rows, groups), for `Grid.stored`."""
    squared_error: float
    """The sum over the weights."""


def round_rows(rows: Rows, grid: Grid, hessian: Hessian, random: np.random.Generator) -> RoundedRows:
    """Chooses the codes, and then fits the scales and biases to them."""
    size = grid.group_size
    inputs = rows.tuned.shape[-1]
    untuned = as_float32(rows.untuned)
    scales, biases, is_kept = _choose_scales(rows, untuned, grid)
    centers = biases + grid.middle_code * scales
    nearest = _nearest_codes(rows.tuned, scales, biases, grid)
    nearest_errors = rows.tuned - _values(nearest, scales, biases)
    if not nearest_errors.any():
        return RoundedRows(nearest.astype(np.uint8), scales, centers, squared_error=0.0)

    kept_scales = scales * is_kept
    error_in_steps = np.linalg.norm(nearest_errors) / (np.linalg.norm(scales) * size**0.5 + _TINY)
    if rows.original is not None:
        offsets = _original_offsets(rows.original - untuned, kept_scales)
        codes = _nearest_codes(rows.tuned + offsets, scales, biases, grid)
    elif error_in_steps < _MIN_ERROR_FOR_FEEDBACK:
        share = min(_MAX_STOCHASTIC_SHARE, float(error_in_steps) * _STOCHASTIC_SHARE_PER_STEP)
        offsets = _random_offsets(kept_scales, size, random) - np.float32(1 - share) * nearest_errors
        codes = _nearest_codes(rows.tuned + offsets, scales, biases, grid)
    else:
        split_scales = hessian.split(scales, size)
        split_biases = hessian.split(biases, size)
        split_codes = _with_feedback(hessian.split(rows.tuned), split_scales, split_biases, grid, hessian)
        codes = hessian.joined(split_codes, inputs)
    del nearest, nearest_errors

    errors = rows.tuned - _values(codes, scales, biases)
    centered_codes = codes - np.float32(grid.middle_code)
    changes = _fit(hessian.split(centered_codes), hessian.split(errors), hessian.split(rows.tuned - untuned), hessian)
    scale_changes, center_changes = (hessian.joined(change, inputs // size) for change in changes)
    errors -= _values(centered_codes, scale_changes, center_changes)

    # A change is often finer than the float type can hold. With this noise, it is stored rightly on average.
    scale_noise, center_noise = random.random((2, *scales.shape), np.float32) - np.float32(0.5)
    scales = scales + scale_changes + scale_noise * grid.resolution(scales)
    centers = centers + center_changes + center_noise * grid.resolution(biases)
    return RoundedRows(codes.astype(np.uint8), scales, centers, float(np.vdot(errors, errors)))


def _grouped(values: np.ndarray, num_groups: int) -> np.ndarray:
    return values.reshape(*values.shape[:-1], num_groups, -1)


def _values(codes: np.ndarray, scales: np.ndarray, biases: np.ndarray) -> np.ndarray:
    return (_grouped(codes, scales.shape[-1]) * scales[..., None] + biases[..., None]).reshape(codes.shape)


def _inverse(scales: np.ndarray) -> np.ndarray:
    """Returns 1 / scales, or 0 for a group that has only one value."""
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)


def _nearest_codes(values: np.ndarray, scales: np.ndarray, biases: np.ndarray, grid: Grid) -> np.ndarray:
    steps = (_grouped(values, scales.shape[-1]) - biases[..., None]) * _inverse(scales)[..., None]
    return np.clip(np.rint(steps, out=steps), grid.min_code, grid.max_code, out=steps).reshape(values.shape)


def _choose_scales(rows: Rows, untuned: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each group's scale and bias in float32, and whether they are the ones that training had.

    On training's grid, a small update is the only error. On a new one, the whole base would be rounded a second time.
    """

    def as_stored(scales: np.ndarray, biases: np.ndarray) -> np.ndarray:
        return np.array(grid.stored(scales, biases + grid.middle_code * scales), np.float32)

    def squared_errors(scales: np.ndarray, biases: np.ndarray) -> np.ndarray:
        errors = rows.tuned - _values(_nearest_codes(rows.tuned, scales, biases, grid), scales, biases)
        grouped = _grouped(errors, scales.shape[-1])
        return np.einsum("...i,...i", grouped, grouped)

    spanning = as_stored(*grid.spanning(rows.tuned))
    if not np.isfinite(spanning).all():
        raise OverflowError
    holding = grid.holding(rows.untuned)
    if holding is None:
        return spanning[0], spanning[1], np.zeros(spanning[0].shape, bool)

    # DoRA rescales each row, and its grid goes with it.
    squared_norms = np.einsum("...i,...i", untuned, untuned)
    row_factors = 1 + np.einsum("...i,...i", rows.tuned - untuned, untuned) * _inverse(squared_norms)
    kept = as_stored(*(part * row_factors[..., None] for part in holding))
    is_kept = squared_errors(*kept) <= squared_errors(*spanning)
    scales, biases = np.where(is_kept, kept, spanning)
    return scales, biases, is_kept


def _original_offsets(differences: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Returns where each original weight lies within its step of training's grid.

    The update then moves across a boundary just those weights that lay near one, so on average it is kept whole.
    An offset never exceeds half a step. Otherwise a code could change with no update at all, since the scales were
    rounded after training's codes had been chosen.
    """
    steps = _grouped(differences, scales.shape[-1]) * _inverse(scales)[..., None]
    steps -= np.rint(steps)
    return (steps * scales[..., None]).reshape(differences.shape)


def _random_offsets(scales: np.ndarray, group_size: int, random: np.random.Generator) -> np.ndarray:
    """Returns a random place within its step for each weight, which does what `_original_offsets` do."""
    steps = random.random((*scales.shape, group_size), np.float32) - np.float32(0.5)
    return (steps * scales[..., None]).reshape(*scales.shape[:-1], -1)


def _with_feedback(
    values: np.ndarray, scales: np.ndarray, biases: np.ndarray, grid: Grid, hessian: Hessian
) -> np.ndarray:
    """Rounds `values`, (batches, rows, width), a column at a time. Each makes up for the errors of those before it."""
    batches = np.arange(len(values))[:, None]
    groups = hessian.order // grid.group_size
    # From here on, the arrays are (batches, width, rows), with the columns in their order.
    inverse_steps = _inverse(scales).swapaxes(1, 2)[batches, groups]
    steps = scales.swapaxes(1, 2)[batches, groups]
    above_bias = values.swapaxes(1, 2)[batches, hessian.order] - biases.swapaxes(1, 2)[batches, groups]
    errors = np.empty(above_bias.shape, np.float32)
    codes = np.empty(above_bias.shape, np.float32)

    for start in range(0, hessian.width, _COLUMNS_AT_ONCE):
        stop = min(start + _COLUMNS_AT_ONCE, hessian.width)
        wanted = above_bias[:, start:stop] + hessian.feedback[:, start:stop, :start] @ errors[:, :start]
        for column in range(start, stop):
            recent = hessian.feedback[:, column, None, start:column] @ errors[:, start:column]
            code = np.rint((wanted[:, column - start] + recent[:, 0]) * inverse_steps[:, column])
            codes[:, column] = code.clip(grid.min_code, grid.max_code, out=code)
            errors[:, column] = above_bias[:, column] - code * steps[:, column]
    return codes[batches, np.argsort(hessian.order)].swapaxes(1, 2)


def _fit(codes: np.ndarray, errors: np.ndarray, update: np.ndarray, hessian: Hessian) -> tuple[np.ndarray, np.ndarray]:
    """Returns the changes of the scales and the centers, (batches, rows, groups), that best make up for the errors.

    The arguments are (batches, rows, width), and `codes` count from the middle one.

    Least squares keeps less than all of the adapter's `update`. Such a shortfall has the same sign in every matrix, and
    adds up where noise would cancel. So the update's own fit is added until nothing is missing along the update.
    """
    num_groups = hessian.bias_fit.shape[-1]
    weighted_update = update @ hessian.beyond_biases
    grouped_codes = _grouped(codes, num_groups)
    sides = [
        np.einsum("...i,...i", _grouped(weighted, num_groups), grouped_codes)
        for weighted in (errors @ hessian.beyond_biases, weighted_update)
    ]
    solutions = np.linalg.solve(_normal_matrices(grouped_codes, hessian), np.stack(sides, axis=-1))
    scale_changes, scales_for_update = np.moveaxis(solutions, -1, 0)

    shortfall = np.vdot(errors, weighted_update) - np.vdot(scale_changes, sides[1])
    held_by_biases = np.vdot(update @ hessian.by_group, update @ hessian.bias_fit)
    held_by_fit = held_by_biases + np.vdot(scales_for_update, sides[1])
    if held_by_fit > 0:
        boost = np.clip(shortfall / held_by_fit, 0, _MAX_UPDATE_BOOST, dtype=np.float32)
        scale_changes = scale_changes + boost * scales_for_update
        errors = errors + boost * update

    left_to_biases = errors - (grouped_codes * scale_changes[..., None]).reshape(errors.shape)
    return scale_changes, left_to_biases @ hessian.bias_fit


def _normal_matrices(codes: np.ndarray, hessian: Hessian) -> np.ndarray:
    """Returns each row's `codes @ H @ codes` by pairs of groups: (batches, rows, groups, groups).

    codes: (batches, rows, groups, group_size).
    """
    *leading, num_groups, size = codes.shape
    matrices = np.empty((*leading, num_groups, num_groups), np.float32)
    for group in range(num_groups):
        start = group * size
        weighted = codes[:, :, group] @ hessian.beyond_biases[:, start : start + size, start:]
        products = np.einsum("...i,...i", _grouped(weighted, num_groups - group), codes[:, :, group:])
        matrices[:, :, group, group:] = products
        matrices[:, :, group:, group] = products
    return matrices + _SCALE_RIDGE * size * np.eye(num_groups, dtype=np.float32)

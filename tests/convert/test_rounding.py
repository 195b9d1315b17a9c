"""Rounding one matrix by its inputs, on the host."""

import numpy as np
import pytest

from macft.adapters.adapter import MAGNITUDE, A, Adapter, B
from macft.backends.probes import InputMoments
from macft.convert.merging import MergedWeight
from macft.convert.quantizing import rounding, store
from macft.convert.quantizing.grid import Grid
from macft.errors import MacftError
from macft.models.weights.quantization import BITS, as_float32, quantize

RANDOM = np.random.default_rng(0)
ORIGINAL = RANDOM.normal(0, 0.1, (48, 192)).astype(np.float32)
# As in a real model, a few directions have most of the inputs' variance, and the update reads those.
DIRECTIONS = RANDOM.standard_normal((8, 192))
INPUTS = (RANDOM.standard_normal((2000, 8)) @ DIRECTIONS + RANDOM.standard_normal((2000, 192))).astype(np.float32)
LORA = {f"m.{A}": DIRECTIONS[:4].astype(np.float32), f"m.{B}": RANDOM.standard_normal((48, 4), np.float32)}


def merged(base, size=2e-4, **tensors):
    return MergedWeight(base, Adapter(LORA | tensors, {"m": size}), "m.weight", "m", slice(None))


def moments_of(grid):
    _, spans, width, _ = rounding.hessian_shape(ORIGINAL.shape, grid)
    padded = np.pad(INPUTS, ((0, 0), (0, spans * width - 192))).reshape(len(INPUTS), spans, width).swapaxes(0, 1)
    return InputMoments((padded.swapaxes(1, 2) @ padded)[None], np.array([len(INPUTS)]))


def rounded(folder, weight, grid, original=None):
    matrices = store.RoundedMatrices(folder, {"m.weight": grid})
    matrices.add("m.weight", weight, original, moments_of(grid))
    return as_float32(matrices["m.weight"])


def share_kept(values, weight):
    untuned = as_float32(weight.base)
    update = INPUTS @ (weight.whole() - untuned).T
    return np.vdot(INPUTS @ (values - untuned).T, update) / np.vdot(update, update)


def output_error(values, weight):
    return np.linalg.norm(INPUTS @ (values - weight.whole()).T)


def test_error_feedback_equals_gptq_as_its_paper_has_it():
    grid = Grid(4, 64, "float32", is_symmetric=True)
    moments = moments_of(grid)
    hessian = rounding.Hessian(moments, grid)
    scales, biases = grid.spanning(ORIGINAL)
    codes = rounding._with_feedback(ORIGINAL[None], scales[None], biases[None], grid, hessian)[0]

    (order,) = hessian.order
    damped = rounding._damped(moments.grams[0, 0], len(INPUTS))[np.ix_(order, order)]
    upper = np.linalg.cholesky(np.linalg.inv(damped)).T
    remaining = ORIGINAL[:, order].astype(np.float64)
    expected = np.empty_like(codes)
    for number, column in enumerate(order):
        scale = scales[:, column // 64]
        bias = biases[:, column // 64]
        expected[:, column] = np.clip(np.rint((remaining[:, number] - bias) / scale), 1, 15)
        error = (remaining[:, number] - expected[:, column] * scale - bias) / upper[number, number]
        remaining[:, number:] -= np.outer(error, upper[number, number:])
    assert (codes == expected).mean() > 0.995


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("has_original", [False, True])
def test_an_update_far_below_a_step_is_kept(has_original, dtype, tmp_path):
    base = quantize(ORIGINAL.astype(store.FLOATS[dtype]), 4)
    weight = merged(base)
    assert share_kept(as_float32(quantize(weight.whole(), 4)), weight) < 0.5
    values = rounded(tmp_path, weight, Grid(4, 64, dtype), ORIGINAL if has_original else None)
    assert share_kept(values, weight) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("grid", [*(Grid(bits, 64, "float32") for bits in BITS), Grid(8, 32, "float16", True)])
def test_the_outputs_are_nearer_than_with_the_nearest_values(grid, tmp_path, monkeypatch):
    monkeypatch.setattr(rounding, "_MAX_SPAN_WIDTH", 128)  # With groups of 64, the second span is padded.
    monkeypatch.setattr(store, "_VALUES_PER_CHUNK", 20 * 192)
    weight = merged(ORIGINAL)
    nearest = as_float32(quantize(weight.whole(), grid.bits, grid.group_size))
    assert output_error(rounded(tmp_path, weight, grid), weight) < 0.7 * output_error(nearest, weight)


@pytest.mark.parametrize(("base_bits", "grid"), [(4, Grid(4, 32, "float16")), (3, Grid(8, 64, "float16"))])
def test_a_quantized_matrix_with_no_update_is_kept_exactly(base_bits, grid, tmp_path):
    base = quantize(ORIGINAL.astype(np.float16), base_bits)
    np.testing.assert_array_equal(rounded(tmp_path, merged(base, size=0), grid), as_float32(base))


def test_the_grid_follows_doras_magnitudes(tmp_path):
    base = quantize(ORIGINAL, 4)
    weight = merged(base, **{f"m.{MAGNITUDE}": np.linspace(1, 2, 48, dtype=np.float32)})
    errors = rounded(tmp_path, weight, Grid(4, 64, "float32")) - weight.whole()
    assert errors.std() < 0.2 * np.abs(base.scales).mean()  # On a new grid, it would be over 0.3 steps.


def test_a_large_expert_is_rounded_a_few_rows_at_a_time(tmp_path, monkeypatch):
    grid = Grid(4, 64, "float32")
    lora = {name: np.stack([values, values[::-1]]) for name, values in LORA.items()}
    weight = merged(np.stack([ORIGINAL, -ORIGINAL]), size=0.01, **lora)
    moments = InputMoments(*(np.concatenate([values, values]) for values in moments_of(grid)))
    sizes = []

    def round_rows(rows, *arguments):
        sizes.append(rows.tuned.size)
        return rounding.round_rows(rows, *arguments)

    monkeypatch.setattr(store, "round_rows", round_rows)
    monkeypatch.setattr(store, "_VALUES_PER_CHUNK", 20 * 192)
    matrices = store.RoundedMatrices(tmp_path, {"m.weight": grid})
    matrices.add("m.weight", weight, None, moments)
    assert max(sizes) == 20 * 192

    nearest = as_float32(quantize(weight.whole(), 4))
    for values, plain, exact in zip(as_float32(matrices["m.weight"]), nearest, weight.whole()):
        assert np.linalg.norm(INPUTS @ (values - exact).T) < 0.7 * np.linalg.norm(INPUTS @ (plain - exact).T)


def test_scales_that_overflow_are_refused(tmp_path):
    with pytest.raises(MacftError, match=r"m\.weight does not fit in float16"):
        rounded(tmp_path, merged(1e7 * ORIGINAL), Grid(4, 32, "float16"))

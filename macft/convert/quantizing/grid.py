"""`Grid`: the values that a format can store for one quantized matrix."""

from dataclasses import dataclass

import numpy as np

from macft.models.weights.quantization import Quantized, Weight, as_float32, quantize
from macft.models.weights.tensor_files import FLOATS


@dataclass(frozen=True)
class Grid:
    """Each weight is `code * scale + bias`, with a scale and a bias for each group of inputs."""

    bits: int
    group_size: int
    dtype: str
    """The float type in which the file holds scales and biases."""
    is_symmetric: bool = False
    """Whether the file holds no bias, since the `middle_code` stands for zero, as in GGUF's Q8_0."""

    @property
    def min_code(self) -> int:
        """A symmetric grid leaves out -128, whose sign llama.cpp's kernels cannot flip."""
        return int(self.is_symmetric)

    @property
    def max_code(self) -> int:
        return 2**self.bits - 1

    @property
    def middle_code(self) -> float:
        return (self.min_code + self.max_code) / 2

    def spanning(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scales and biases, (..., groups), that span each group of `values`, (..., inputs)."""
        if not self.is_symmetric:
            plain = quantize(values, self.bits, self.group_size)
            assert plain.biases is not None
            return plain.scales, plain.biases
        groups = values.reshape(*values.shape[:-1], -1, self.group_size)
        scales = np.abs(groups).max(axis=-1) / np.float32(self.max_code - self.middle_code)
        return scales, -self.middle_code * scales

    def holding(self, weight: Weight) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns the scales and biases, (..., groups), that hold a quantized weight's values exactly, if any do."""
        if self.is_symmetric or not isinstance(weight, Quantized) or weight.biases is None:
            return None
        if weight.bits > self.bits or weight.group_size % self.group_size:
            return None
        repeats = weight.group_size // self.group_size
        scales = as_float32(weight.scales) / np.float32(2 ** (self.bits - weight.bits))
        return np.repeat(scales, repeats, axis=-1), np.repeat(as_float32(weight.biases), repeats, axis=-1)

    def stored(self, scales: np.ndarray, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scales and the biases as the file holds them. A center is the value of the `middle_code`.

        The bias makes up for the rounding of its scale, so that the center stays in place.
        """
        dtype = FLOATS[self.dtype]
        with np.errstate(over="ignore", invalid="ignore"):
            stored_scales = scales.astype(dtype)
            biases = -self.middle_code * as_float32(stored_scales)
            if not self.is_symmetric:
                biases += centers
            return stored_scales, biases.astype(dtype)

    def resolution(self, values: np.ndarray) -> np.ndarray:
        """Returns the distance between neighbouring stored floats, near each of the float32 `values`."""
        _, exponents = np.frexp(values)
        unit = np.float32(np.spacing(np.ones((), FLOATS[self.dtype])))
        return np.ldexp(unit, exponents - 1) * (values != 0)

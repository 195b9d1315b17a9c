"""Quantized weights. One quantizer on the host serves every backend and device, so all get the same model."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from macft.models.weights.dtypes import ByTypeName, numpy_dtype

GROUP_SIZE = 64
"""The number of inputs that share a scale and a bias. It is MLX's default."""
BITS = (2, 3, 4, 5, 6, 8)
WORD_BITS = 32
"""Codes are packed into words of this many bits."""

# A scale and a bias of 16 bits each, shared by a group.
_AFFINE_SCALE_BITS = 2 * 16 / GROUP_SIZE
_VALUES_AT_ONCE = 1 << 18  # Small enough for the work on them to stay in the processor's cache.
_MAX_THREADS = 8
_MIN_STEP = np.float32(1e-7)  # MLX's, for a group whose values are all the same.

_E2M1 = "float4_e2m1fn"
_E4M3 = "float8_e4m3fn"
_E8M0 = "float8_e8m0fnu"


def _value_of_each_code(type_name: str) -> np.ndarray:
    num_codes = 16 if type_name == _E2M1 else 256
    return np.arange(num_codes, dtype=np.uint8).view(numpy_dtype(type_name)).astype(np.float32)


CODE_VALUES = ByTypeName(_value_of_each_code, {"mxfp4": _E2M1, "nvfp4": _E2M1, "mxfp8": _E4M3, "fp8": _E4M3})
"""The value that each code stands for, in the modes whose codes are small floats."""
SCALE_VALUES = ByTypeName(_value_of_each_code, {"mxfp4": _E8M0, "nvfp4": _E4M3, "mxfp8": _E8M0})
"""The value that each scale stands for, in the modes whose scales are bytes."""

_Index = int | slice | np.ndarray | EllipsisType | None


@dataclass(frozen=True)
class Quantized:
    """A matrix, or a stack of them, as `code * scale + bias`, with a scale for each group along the input axis."""

    words: np.ndarray
    """(..., outputs, inputs * bits / 32) in uint32: the codes, packed from the low bits up."""
    scales: np.ndarray
    """(..., outputs, groups)"""
    biases: np.ndarray | None
    """(..., outputs, groups), in the affine mode only."""
    bits: int
    mode: str = "affine"
    row_scales: np.ndarray | None = None
    """(..., outputs, 1) in float32: NVFP4's second scale."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(..., outputs, inputs)"""
        return *self.words.shape[:-1], self.words.shape[-1] * WORD_BITS // self.bits

    @property
    def group_size(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    @property
    def parts(self) -> dict[str, np.ndarray]:
        """The arrays that it has, by the names of their fields."""
        parts = {"words": self.words, "scales": self.scales, "biases": self.biases, "row_scales": self.row_scales}
        return {name: part for name, part in parts.items() if part is not None}

    def with_parts(self, parts: Mapping[str, np.ndarray]) -> "Quantized":
        """Returns a weight that is packed in the same way, and has these arrays."""
        return Quantized(
            parts["words"], parts["scales"], parts.get("biases"), self.bits, self.mode, parts.get("row_scales")
        )

    def mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> "Quantized":
        """Applies `change` to each of the arrays. It may do anything that leaves the last axis alone."""
        return self.with_parts({name: change(part) for name, part in self.parts.items()})

    def __getitem__(self, rows: _Index | tuple[_Index, ...]) -> "Quantized":
        return self.mapped(lambda part: part[rows])

    def tensors(self, module: str) -> dict[str, np.ndarray]:
        """Returns the arrays under the names that mlx-lm stores them by."""
        tensors = {}
        for name, part in self.parts.items():
            suffix = "weight" if name == "words" else name
            tensors[f"{module}.{suffix}"] = part
        return tensors


Weight = np.ndarray | Quantized


def estimated_packed_bytes(parameters: int, bits: int, scale_bits: float = _AFFINE_SCALE_BITS) -> int:
    """Returns the size of quantized parameters. `scale_bits` is each parameter's share of the scales and biases."""
    return int(parameters * (bits + scale_bits) / 8)


def joined(weights: Sequence[Weight], join: Callable[[list[np.ndarray]], np.ndarray]) -> Weight:
    """Stacks or concatenate weights along a leading axis. The result stays packed if all are packed alike."""
    packed = [weight for weight in weights if isinstance(weight, Quantized)]
    packings = {(weight.mode, weight.bits, weight.group_size, *weight.parts) for weight in packed}
    if len(packed) == len(weights) and len(packings) == 1:
        parts = {}
        for name in packed[0].parts:
            parts[name] = join([weight.parts[name] for weight in packed])
        return packed[0].with_parts(parts)
    dense = [dequantize(weight) if isinstance(weight, Quantized) else weight for weight in weights]
    return join(dense)


def quantize(weight: np.ndarray, bits: int, group_size: int = GROUP_SIZE) -> Quantized:
    """Quantizes (..., outputs, inputs) in the affine mode. The result equals `mx.quantize` on the CPU, bit for bit."""
    if weight.ndim > 2:
        flat = quantize(weight.reshape(-1, weight.shape[-1]), bits, group_size)
        return flat.mapped(lambda part: part.reshape(*weight.shape[:-1], -1))
    outputs, inputs = weight.shape
    max_code = np.float32(2**bits - 1)
    packed = np.empty((outputs, inputs * bits // 8), np.uint8)
    scales = np.empty((outputs, inputs // group_size), weight.dtype)
    biases = np.empty_like(scales)

    def quantize_rows(rows: slice) -> None:
        groups = weight[rows].astype(np.float32).reshape(-1, group_size)
        scale, bias = _scales_and_biases(groups, max_code)
        groups -= bias[:, None]
        groups /= scale[:, None]
        np.rint(groups, out=groups)
        np.clip(groups, 0, max_code, out=groups)
        codes = groups.astype(np.uint8).reshape(-1, inputs)
        packed[rows] = _pack(codes, bits)
        scales[rows] = scale.reshape(len(codes), -1)
        biases[rows] = bias.reshape(len(codes), -1)

    _for_slices_of_rows(quantize_rows, outputs, inputs)
    return Quantized(packed.view(np.uint32), scales, biases, bits)


def _scales_and_biases(groups: np.ndarray, max_code: np.float32) -> tuple[np.ndarray, np.ndarray]:
    """Returns the scale and the bias of each of (groups, group_size).

    Code 0 stands for the group's value of largest magnitude, its edge. The step from one code to the next is then
    adjusted, so that a whole number of steps from the edge is exactly zero.
    """
    transposed = np.ascontiguousarray(groups.T)  # NumPy reduces along a long axis several times faster.
    low = transposed.min(axis=0)
    high = transposed.max(axis=0)
    low_is_edge = np.abs(low) > np.abs(high)
    edge = np.where(low_is_edge, low, high)
    step = np.maximum((high - low) / max_code, _MIN_STEP)
    step = np.where(low_is_edge, step, -step)
    steps_to_zero = np.rint(edge / step)
    scales = np.divide(edge, steps_to_zero, out=step, where=steps_to_zero != 0)
    biases = np.where(steps_to_zero != 0, edge, np.float32(0))
    return scales, biases


def dequantize(weight: Quantized) -> np.ndarray:
    """Returns the values of a quantized weight, in float32."""
    flat = weight.mapped(lambda part: part.reshape(-1, part.shape[-1]))
    outputs, inputs = flat.shape
    dense = np.empty((outputs, inputs), np.float32)

    def dequantize_rows(rows: slice) -> None:
        part = flat[rows]
        codes = _unpack(np.ascontiguousarray(part.words).view(np.uint8), part.bits)
        if part.mode in CODE_VALUES:
            codes = CODE_VALUES[part.mode][codes]
        scales = _float32_scales(part)
        groups = codes.reshape(*scales.shape, -1) * scales[..., None]
        if part.biases is not None:
            groups += part.biases[..., None].astype(np.float32)
        dense[rows] = groups.reshape(-1, inputs)

    _for_slices_of_rows(dequantize_rows, outputs, inputs)
    return dense.reshape(weight.shape)


def as_float32(weight: Weight) -> np.ndarray:
    """Returns a weight's values in float32. An array that has that type is not copied."""
    if isinstance(weight, Quantized):
        return dequantize(weight)
    return weight.astype(np.float32, copy=False)


def _float32_scales(weight: Quantized) -> np.ndarray:
    if weight.mode in SCALE_VALUES:
        scale_of_each_byte = SCALE_VALUES[weight.mode]
        scales = scale_of_each_byte[weight.scales]
    else:
        scales = weight.scales.astype(np.float32)
    if weight.row_scales is not None:
        scales = scales * weight.row_scales
    return scales


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Packs uint8 codes, (..., outputs, inputs), into `Quantized.words`."""
    packed = _pack(np.ascontiguousarray(codes).reshape(-1, codes.shape[-1]), bits)
    return np.ascontiguousarray(packed).view(np.uint32).reshape(*codes.shape[:-1], -1)


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Packs (rows, inputs) codes of one byte each into (rows, inputs * bits / 8) bytes."""
    if bits == 8:
        return codes
    if bits == 4:
        pairs = codes.view(np.uint16)
        return (pairs | (pairs >> 4)).astype(np.uint8)
    # Eight codes fill `bits` whole bytes, and fit in one 64-bit number.
    shifts = np.arange(0, 8 * bits, bits, dtype=np.uint64)
    eights = np.bitwise_or.reduce(codes.reshape(-1, 8) << shifts, axis=1, keepdims=True)
    return eights.view(np.uint8)[:, :bits].reshape(len(codes), -1)


def _unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    """Undoes `_pack`. The codes come back in order, but not always in their rows."""
    if bits == 8:
        return packed
    if bits == 4:
        pairs = packed.astype(np.uint16)
        return ((pairs | (pairs << 4)) & 0x0F0F).view(np.uint8)
    eights = np.pad(packed.reshape(-1, bits), ((0, 0), (0, 8 - bits))).view(np.uint64)
    shifts = np.arange(0, 8 * bits, bits, dtype=np.uint64)
    mask = np.uint8(2**bits - 1)
    return (eights >> shifts).astype(np.uint8) & mask


def _for_slices_of_rows(work: Callable[[slice], None], outputs: int, inputs: int) -> None:
    """Calls `work` on slices that cover a matrix's rows, in several threads if there are several slices."""
    rows_at_once = max(1, _VALUES_AT_ONCE // inputs)
    if outputs <= rows_at_once:
        work(slice(0, outputs))
        return
    slices = [slice(start, start + rows_at_once) for start in range(0, outputs, rows_at_once)]
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        list(pool.map(work, slices))  # Taking the results raises any thread's error.

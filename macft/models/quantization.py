"""MLX's affine format. One quantizer on the host serves every backend and device, so all get the same model."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

GROUP_SIZE = 64
_VALUES_AT_ONCE = 1 << 18  # Small enough for the work on them to stay in the processor's cache.


@dataclass(frozen=True)
class Quantized:
    """A matrix as `codes * scale + bias`, with one scale and bias for each group along the input axis."""

    words: np.ndarray
    """uint32 [outputs, inputs * bits / 32], codes packed from the low bits up."""
    scales: np.ndarray
    biases: np.ndarray
    bits: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], self.words.shape[1] * 32 // self.bits

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    def __getitem__(self, rows: np.ndarray | slice) -> "Quantized":
        return Quantized(self.words[rows], self.scales[rows], self.biases[rows], self.bits)

    def tensors(self, module: str) -> dict[str, np.ndarray]:
        return {f"{module}.weight": self.words, f"{module}.scales": self.scales, f"{module}.biases": self.biases}


def quantize(weight: np.ndarray, bits: int, group_size: int = GROUP_SIZE) -> Quantized:
    """Equals `mx.quantize` on the CPU, bit for bit."""
    outputs, inputs = weight.shape
    top = np.float32(2**bits - 1)
    packed = np.empty((outputs, inputs * bits // 8), np.uint8)
    scales = np.empty((outputs, inputs // group_size), weight.dtype)
    biases = np.empty_like(scales)

    def work(rows: slice) -> None:
        groups = weight[rows].astype(np.float32).reshape(-1, group_size)
        across = np.ascontiguousarray(groups.T)  # NumPy reduces along a long axis several times faster.
        low, high = across.min(axis=0), across.max(axis=0)
        low_is_edge = np.abs(low) > np.abs(high)
        step = np.maximum((high - low) / top, np.float32(1e-7))
        step = np.where(low_is_edge, step, -step)
        edge = np.where(low_is_edge, low, high)
        steps_to_zero = np.rint(edge / step)
        scale = np.divide(edge, steps_to_zero, out=step, where=steps_to_zero != 0)
        bias = np.where(steps_to_zero != 0, edge, np.float32(0))
        groups -= bias[:, None]
        groups /= scale[:, None]
        codes = np.clip(np.rint(groups, out=groups), 0, top, out=groups).astype(np.uint8).reshape(-1, inputs)
        if bits == 4:
            pairs = codes.view(np.uint16)
            codes = (pairs | (pairs >> 4)).astype(np.uint8)
        packed[rows] = codes
        scales[rows], biases[rows] = scale.reshape(len(codes), -1), bias.reshape(len(codes), -1)

    _by_rows(work, outputs, inputs)
    return Quantized(packed.view(np.uint32), scales, biases, bits)


def dequantize(weight: Quantized) -> np.ndarray:
    """The matrix in float32."""
    outputs, inputs = weight.shape
    dense = np.empty((outputs, inputs), np.float32)

    def work(rows: slice) -> None:
        codes = np.ascontiguousarray(weight.words[rows]).view(np.uint8)
        if weight.bits == 4:
            pairs = codes.astype(np.uint16)
            codes = ((pairs | (pairs << 4)) & 0x0F0F).view(np.uint8)
        scales, biases = (part[rows, :, None].astype(np.float32) for part in (weight.scales, weight.biases))
        dense[rows] = (codes.reshape(len(codes), -1, weight.group_size) * scales + biases).reshape(-1, inputs)

    _by_rows(work, outputs, inputs)
    return dense


def as_float32(weight: np.ndarray | Quantized) -> np.ndarray:
    return dequantize(weight) if isinstance(weight, Quantized) else weight.astype(np.float32, copy=False)


def _by_rows(work: Callable[[slice], None], outputs: int, inputs: int) -> None:
    count = max(1, _VALUES_AT_ONCE // inputs)
    if outputs <= count:
        work(slice(0, outputs))
        return
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        list(pool.map(work, (slice(start, start + count) for start in range(0, outputs, count))))

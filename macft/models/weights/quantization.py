"""Packed weights. One quantizer on the host serves every backend and device, so all get the same model."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

GROUP_SIZE = 64
BITS = (2, 3, 4, 5, 6, 8)
_VALUES_AT_ONCE = 1 << 18  # Small enough for the work on them to stay in the processor's cache.

_BYTES = np.arange(256, dtype=np.uint8)
_E2M1, _E4M3, _E8M0 = (
    values.view(kind).astype(np.float32)
    for values, kind in (
        (_BYTES[:16], ml_dtypes.float4_e2m1fn),
        (_BYTES, ml_dtypes.float8_e4m3fn),
        (_BYTES, ml_dtypes.float8_e8m0fnu),
    )
)
CODE_VALUES = {"mxfp4": _E2M1, "nvfp4": _E2M1, "mxfp8": _E4M3, "fp8": _E4M3}
"""What each code stands for, in the modes whose codes are small floats."""
SCALE_VALUES = {"mxfp4": _E8M0, "nvfp4": _E4M3, "mxfp8": _E8M0}
"""The same for the modes whose scales are bytes."""


@dataclass(frozen=True)
class Quantized:
    """A matrix, or a stack of them, as `code * scale + bias`, with a scale for each group along the input axis."""

    words: np.ndarray
    """uint32 [..., outputs, inputs * bits / 32], codes packed from the low bits up."""
    scales: np.ndarray
    biases: np.ndarray | None
    bits: int
    mode: str = "affine"
    row_scales: np.ndarray | None = None
    """float32 [..., outputs, 1]: NVFP4's second scale."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-1], self.words.shape[-1] * 32 // self.bits

    @property
    def group_size(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    @property
    def parts(self) -> dict[str, np.ndarray]:
        given = {"words": self.words, "scales": self.scales, "biases": self.biases, "row_scales": self.row_scales}
        return {name: part for name, part in given.items() if part is not None}

    def mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> "Quantized":
        """`change` may do anything that leaves the last axis alone."""
        changed: dict[str, Any] = {name: change(part) for name, part in self.parts.items()}
        return replace(self, **changed)

    def __getitem__(self, rows: Any) -> "Quantized":
        return self.mapped(lambda part: part[rows])

    def tensors(self, module: str) -> dict[str, np.ndarray]:
        return {f"{module}.{'weight' if name == 'words' else name}": part for name, part in self.parts.items()}


Weight = np.ndarray | Quantized


def joined(weights: Sequence[Weight], join: Callable[[list[np.ndarray]], np.ndarray]) -> Weight:
    """Stacks or concatenates along a leading axis. The result stays packed if all are packed alike."""
    packed = [weight for weight in weights if isinstance(weight, Quantized)]
    if len(packed) == len(weights) and len({(w.mode, w.bits, w.group_size, *w.parts) for w in packed}) == 1:
        parts: dict[str, Any] = {name: join([weight.parts[name] for weight in packed]) for name in packed[0].parts}
        return replace(packed[0], **parts)
    return join([dequantize(weight) if isinstance(weight, Quantized) else weight for weight in weights])


def quantize(weight: np.ndarray, bits: int, group_size: int = GROUP_SIZE) -> Quantized:
    """Equals `mx.quantize` on the CPU, bit for bit."""
    if weight.ndim > 2:
        flat = quantize(weight.reshape(-1, weight.shape[-1]), bits, group_size)
        return flat.mapped(lambda part: part.reshape(*weight.shape[:-1], -1))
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
        packed[rows] = _pack(codes, bits)
        scales[rows], biases[rows] = scale.reshape(len(codes), -1), bias.reshape(len(codes), -1)

    _by_rows(work, outputs, inputs)
    return Quantized(packed.view(np.uint32), scales, biases, bits)


def dequantize(weight: Quantized) -> np.ndarray:
    """The matrix in float32."""
    flat = weight.mapped(lambda part: part.reshape(-1, part.shape[-1]))
    outputs, inputs = flat.shape
    dense = np.empty((outputs, inputs), np.float32)

    def work(rows: slice) -> None:
        part = flat[rows]
        codes = _unpack(np.ascontiguousarray(part.words).view(np.uint8), part.bits)
        codes = CODE_VALUES[part.mode][codes] if part.mode in CODE_VALUES else codes
        scales = SCALE_VALUES[part.mode][part.scales] if part.mode in SCALE_VALUES else part.scales.astype(np.float32)
        scales = scales if part.row_scales is None else scales * part.row_scales
        values = codes.reshape(*scales.shape, -1) * scales[..., None]
        if part.biases is not None:
            values += part.biases[..., None].astype(np.float32)
        dense[rows] = values.reshape(-1, inputs)

    _by_rows(work, outputs, inputs)
    return dense.reshape(weight.shape)


def as_float32(weight: Weight) -> np.ndarray:
    return dequantize(weight) if isinstance(weight, Quantized) else weight.astype(np.float32, copy=False)


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    if bits == 8:
        return codes
    if bits == 4:
        pairs = codes.view(np.uint16)
        return (pairs | (pairs >> 4)).astype(np.uint8)
    # Eight codes fill `bits` whole bytes.
    eights = np.bitwise_or.reduce(
        codes.reshape(-1, 8) << np.arange(0, 8 * bits, bits, dtype=np.uint64), 1, keepdims=True
    )
    return eights.view(np.uint8)[:, :bits].reshape(len(codes), -1)


def _unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    if bits == 8:
        return packed
    if bits == 4:
        pairs = packed.astype(np.uint16)
        return ((pairs | (pairs << 4)) & 0x0F0F).view(np.uint8)
    eights = np.pad(packed.reshape(-1, bits), ((0, 0), (0, 8 - bits))).view(np.uint64)
    return (eights >> np.arange(0, 8 * bits, bits, dtype=np.uint64)).astype(np.uint8) & np.uint8(2**bits - 1)


def _by_rows(work: Callable[[slice], None], outputs: int, inputs: int) -> None:
    count = max(1, _VALUES_AT_ONCE // inputs)
    if outputs <= count:
        work(slice(0, outputs))
        return
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        list(pool.map(work, (slice(start, start + count) for start in range(0, outputs, count))))

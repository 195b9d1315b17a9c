"""Finding each weight among a checkpoint's tensors: a packed one is several, which each format names otherwise."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from macft.errors import MacftError, listing
from macft.models.weights.quantization import BITS, GROUP_SIZE, Quantized, Weight
from macft.models.weights.tensor_files import StoredTensor

_METHODS = {"mxfp4": 4, "fp8": 8, "fbgemm_fp8": 8, "modelopt": None, "compressed-tensors": None}
_MLX_MODES = ("affine", "mxfp4", "nvfp4", "mxfp8")
# Scales for quantizing activations and caches, which macft leaves in the compute type.
_ACTIVATION_SCALES = re.compile(r"[._](input_scale(_ub)?|activation_scale|input_global_scale|[kv]_scale)$")
_SCALES = re.compile(r"(\.scales|_scales|_scale_inv|\.weight_scale)$")
_NVFP4_RANGE = 448 * 6


@dataclass(frozen=True)
class InFile:
    """A weight that its file holds just as it is used, so that it can be read straight into a buffer."""

    parts: dict[str, StoredTensor]
    """By the names of `Quantized`'s parts, or else its `values` alone."""
    bits: int = 0
    mode: str = "affine"

    def assembled(self, parts: dict[str, np.ndarray]) -> Weight:
        if not self.bits:
            return parts["values"]
        return Quantized(parts["words"], parts["scales"], parts.get("biases"), self.bits, self.mode)


@dataclass(frozen=True)
class StoredWeight:
    shape: tuple[int, ...]
    read: Callable[[np.ndarray | None], Weight]
    """All of it, or the given rows."""
    packed_bytes: int | None = None
    bits: int | None = None
    is_fp8: bool = False
    in_file: InFile | None = None

    def changed(self, shape: tuple[int, ...], change: Callable[[Any], Weight]) -> "StoredWeight":
        size = self.packed_bytes and self.packed_bytes * math.prod(shape) // math.prod(self.shape)
        return replace(self, shape=shape, read=lambda _: change(self.read(None)), packed_bytes=size, in_file=None)


def stated_bits(stored: dict[str, Any]) -> int | None:
    """What a config says that its weights are packed at. Refuses the formats that macft cannot read."""
    if mlx := stored.get("quantization"):
        for entry in [mlx, *(value for value in mlx.values() if isinstance(value, dict))]:
            mode, bits = entry.get("mode", "affine"), entry.get("bits", mlx.get("bits"))
            if mode not in _MLX_MODES or bits not in BITS:
                raise MacftError(f"This model has {bits}-bit {mode} weights. macft reads {listing(_MLX_MODES)}.")
        return int(mlx["bits"])
    if not (settings := stored.get("quantization_config")):
        return None
    method = settings.get("quant_method", "another tool")
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    if method not in _METHODS or any(scheme.get("type") == "int" for scheme in schemes):
        raise MacftError(f"This model was quantized with {method}. Use the original weights, or MLX-quantized ones.")
    is_narrow = "4" in settings.get("quant_algo", "") or any(scheme.get("num_bits") == 4 for scheme in schemes)
    return _METHODS[method] or (4 if is_narrow else 8)


def find_weights(tensors: Mapping[str, StoredTensor], stored: dict[str, Any]) -> dict[str, StoredWeight]:
    """By the name that each would have if it were not packed."""
    left = {name: tensor for name, tensor in tensors.items() if not _ACTIVATION_SCALES.search(name)}
    found = {}
    for name in [name for name in left if _SCALES.search(name)]:
        stem = _SCALES.sub("", name)
        if name.endswith(".scales") and f"{stem}.weight" in left:
            found[f"{stem}.weight"] = _mlx(stem, left, stored.get("quantization") or {})
        elif f"{stem}_blocks" in left:
            found[stem] = _packed(4, "mxfp4", left.pop(f"{stem}_blocks"), left.pop(name))
        elif name.endswith("_scale_inv") and stem in left:
            found[stem] = _fp8(left.pop(stem), left.pop(name), stored)
        elif name.endswith(".weight_scale"):
            found[f"{stem}.weight"] = _float_packed(stem, left, stored)
    return {name: _dense(tensor) for name, tensor in left.items()} | found


def _dense(tensor: StoredTensor) -> StoredWeight:
    in_file = InFile({"values": tensor}) if isinstance(tensor, StoredTensor) else None
    return StoredWeight(tensor.shape, _reader(tensor), in_file=in_file)


def _mlx(module: str, left: dict[str, StoredTensor], packing: dict[str, Any]) -> StoredWeight:
    own = packing.get(module)
    entry: dict[str, Any] = {"group_size": GROUP_SIZE, "bits": 4, "mode": "affine"} | (
        own if isinstance(own, dict) else packing
    )
    words, scales = left.pop(f"{module}.weight"), left.pop(f"{module}.scales")
    # A module may have other bits than the config says. With the size of a group, its shapes tell.
    bits = words.shape[-1] * 32 / (scales.shape[-1] * entry["group_size"])
    if bits not in BITS or (entry["mode"] == "affine") != (f"{module}.biases" in left):
        raise MacftError(f"{words.path} packs {module} otherwise than its config says.")
    biases, largest = left.pop(f"{module}.biases", None), left.pop(f"{module}.global_scale", None)
    factor = (lambda: largest.read() / _NVFP4_RANGE) if largest else None
    return _packed(int(bits), entry["mode"], words, scales, biases, factor)


def _float_packed(module: str, left: dict[str, StoredTensor], stored: dict[str, Any]) -> StoredWeight:
    """As NVIDIA's ModelOpt and compressed-tensors store them."""
    codes = left.pop(f"{module}.weight_packed", None) or left.pop(f"{module}.weight")
    scales = left.pop(f"{module}.weight_scale")
    if times := left.pop(f"{module}.weight_scale_2", None):
        return _packed(4, "nvfp4", codes, scales, factor=times.read)
    if over := left.pop(f"{module}.weight_global_scale", None):
        return _packed(4, "nvfp4", codes, scales, factor=lambda: 1 / over.read())
    if scales.dtype == np.uint8:
        return _packed(4, "mxfp4", codes, scales) if codes.dtype == np.uint8 else _packed(8, "mxfp8", codes, scales)
    return _fp8(codes, scales, stored)


def _packed(
    bits: int, mode: str, words: StoredTensor, scales: StoredTensor, biases: StoredTensor | None = None,
    factor: Callable[[], np.ndarray] | None = None,
) -> StoredWeight:  # fmt: skip
    def read(rows: np.ndarray | None) -> Quantized:
        steps = _reader(scales)(rows)
        codes = _reader(words)(rows).reshape(*steps.shape[:-1], -1).view(np.uint32)
        second = None
        if factor:
            given = np.asarray(factor(), np.float32).reshape(-1, *[1] * (steps.ndim - 1))
            second = np.broadcast_to(given, (*steps.shape[:-1], 1)).copy()
        steps = steps if mode == "affine" else steps.view(np.uint8)
        return Quantized(codes, steps, _reader(biases)(rows) if biases else None, bits, mode, second)

    inputs = words.nbytes * 8 // bits // math.prod(scales.shape[:-1])
    size = sum(part.nbytes for part in (words, scales, biases) if part)
    parts = {"words": replace(words, dtype=np.dtype(np.uint32), shape=(*scales.shape[:-1], inputs * bits // 32))}
    parts |= {"scales": scales, "biases": biases} if biases else {"scales": replace(scales, dtype=np.dtype(np.uint8))}
    in_file = None if factor else InFile(parts, bits, mode)
    return StoredWeight((*scales.shape[:-1], inputs), read, size, bits, in_file=in_file)


def _fp8(codes: StoredTensor, scales: StoredTensor, stored: dict[str, Any]) -> StoredWeight:
    """There is one scale for the matrix, for each row or for each tile. Each row is given its own."""
    if codes.dtype.name != "float8_e4m3fn" or codes.shape[-1] % 4:
        raise MacftError(f"{codes.path} has scaled {codes.dtype.name} weights, which macft cannot read.")
    *stack, outputs, inputs = codes.shape
    grid = scales.shape[-2:] if len(scales.shape) == len(codes.shape) else (math.prod(scales.shape[len(stack) :]), 1)
    tile = (stored.get("quantization_config") or {}).get("weight_block_size") or (0, 0)
    height, width = (
        side if side and -(-size // side) == count else -(-size // count)
        for size, count, side in zip((outputs, inputs), grid, tile)
    )
    group = math.gcd(width, inputs)

    def read(rows: np.ndarray | None) -> Quantized:
        given = scales.read()
        steps = (np.exp2(given - np.float32(127)) if given.dtype == np.uint8 else given).astype(np.float32)
        places = np.arange(outputs) if rows is None else rows
        steps = steps.reshape(*stack, *grid)[..., places // height, :][..., np.arange(0, inputs, group) // width]
        return Quantized(_reader(codes)(rows).view(np.uint32), np.ascontiguousarray(steps), None, 8, "fp8")

    return StoredWeight(codes.shape, read, codes.nbytes + 4 * codes.nbytes // group, 8, is_fp8=True)


def _reader(tensor: StoredTensor) -> Callable[[np.ndarray | None], np.ndarray]:
    return lambda rows: tensor.read() if rows is None else tensor.rows(rows)

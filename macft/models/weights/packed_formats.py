"""Finding each weight among a checkpoint's tensors.

A quantized ("packed") weight is stored as several tensors, which each format names in its own way.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from macft.errors import MacftError, listing
from macft.json_types import JsonObject
from macft.models.weights.quantization import BITS, GROUP_SIZE, WORD_BITS, Quantized, Weight, as_float32
from macft.models.weights.tensor_files import StoredTensor, TensorSource

# The bits of each `quant_method` that macft reads. With None, the rest of the config says.
_BITS_BY_METHOD = {"mxfp4": 4, "fp8": 8, "fbgemm_fp8": 8, "modelopt": None, "compressed-tensors": None}
_MLX_MODES = ("affine", "mxfp4", "nvfp4", "mxfp8")
_MLX_DEFAULTS: JsonObject = {"group_size": GROUP_SIZE, "bits": 4, "mode": "affine"}
# Scales for quantizing activations and caches, which macft leaves in the compute type.
_ACTIVATION_SCALES = re.compile(r"[._](input_scale(_ub)?|activation_scale|input_global_scale|[kv]_scale)$")
_SCALES = re.compile(r"(\.scales|_scales|_scale_inv|\.weight_scale)$")
_NVFP4_RANGE = 448 * 6  # The largest FP8 scale times the largest FP4 code.
_E8M0_BIAS = 127  # A scale that is stored as a byte is 2 to the power of that byte less this.
_FP8_CODES_PER_WORD = 4
_ROWS_COMPARED_AT_ONCE = 4096


@dataclass(frozen=True)
class InFile:
    """A weight that its file holds just as it is used, so that it can be read straight into a buffer."""

    parts: dict[str, StoredTensor]
    """Its tensors, by the names of `Quantized`'s parts. An unquantized weight has only `values`."""
    bits: int = 0
    """0 if it is not quantized."""
    mode: str = "affine"

    def assembled(self, parts: dict[str, np.ndarray]) -> Weight:
        """Returns the weight, from the arrays into which its parts were read."""
        if not self.bits:
            return parts["values"]
        return Quantized(parts["words"], parts["scales"], parts.get("biases"), self.bits, self.mode)


@dataclass(frozen=True)
class StoredWeight:
    """One weight of a checkpoint, which is read on demand."""

    shape: tuple[int, ...]
    """The shape of its values, however they are packed."""
    read: Callable[[np.ndarray | None], Weight]
    """Reads the given rows, or with None all of them."""
    packed_bytes: int | None = None
    """Its size in memory, if it is stored quantized."""
    bits: int | None = None
    is_fp8: bool = False
    in_file: InFile | None = None

    def changed(self, shape: tuple[int, ...], change: Callable[[Weight], Weight]) -> "StoredWeight":
        """Returns a weight of `shape` whose values are `change` of this one's. It is always read entirely."""
        return self.derived(shape, lambda _rows: change(self.read(None)))

    def derived(self, shape: tuple[int, ...], read: Callable[[np.ndarray | None], Weight]) -> "StoredWeight":
        """Returns a weight that is packed as this one is, but has another shape and is read in another way."""
        packed_bytes = self.packed_bytes
        if packed_bytes:
            packed_bytes = packed_bytes * math.prod(shape) // math.prod(self.shape)
        return replace(self, shape=shape, read=read, packed_bytes=packed_bytes, in_file=None)


def swap_last_axes(weight: StoredWeight) -> StoredWeight:
    """Returns an unquantized weight of three axes with the last two swapped."""
    first, second, third = weight.shape
    return weight.changed((first, third, second), lambda values: np.asarray(values).swapaxes(1, 2))


def have_equal_values(first: StoredWeight, second: StoredWeight) -> bool:
    """Compares two matrices a slice at a time, so that neither is in memory at once."""
    if first.shape != second.shape:
        return False
    num_rows = first.shape[0]
    for start in range(0, num_rows, _ROWS_COMPARED_AT_ONCE):
        rows = np.arange(start, min(start + _ROWS_COMPARED_AT_ONCE, num_rows))
        if not np.array_equal(as_float32(first.read(rows)), as_float32(second.read(rows))):
            return False
    return True


def stated_bits(config_json: JsonObject) -> int | None:
    """Returns the bits at which a config says that its weights are packed. Refuses a format that macft cannot read."""
    if config_json.get("quantization"):
        return _mlx_bits(config_json["quantization"])
    if config_json.get("quantization_config"):
        return _transformers_bits(config_json["quantization_config"])
    return None


def _mlx_bits(quantization: JsonObject) -> int:
    by_module = [value for value in quantization.values() if isinstance(value, dict)]
    for settings in [quantization, *by_module]:
        mode = settings.get("mode", "affine")
        bits = settings.get("bits", quantization.get("bits"))
        if mode not in _MLX_MODES or bits not in BITS:
            raise MacftError(f"This model has {bits}-bit {mode} weights. macft reads {listing(_MLX_MODES)}.")
    return int(quantization["bits"])


def _transformers_bits(quantization: JsonObject) -> int:
    method = quantization.get("quant_method", "another tool")
    groups = quantization.get("config_groups") or {}
    schemes = [group.get("weights") or {} for group in groups.values()]
    if method not in _BITS_BY_METHOD or any(scheme.get("type") == "int" for scheme in schemes):
        raise MacftError(f"This model was quantized with {method}. Use the original weights, or MLX-quantized ones.")
    bits = _BITS_BY_METHOD[method]
    if bits:
        return bits
    if "4" in quantization.get("quant_algo", "") or any(scheme.get("num_bits") == 4 for scheme in schemes):
        return 4
    return 8


def find_weights(tensors: Mapping[str, TensorSource], config_json: JsonObject) -> dict[str, StoredWeight]:
    """Groups tensors into weights, each under the name that it would have if it were not packed."""
    tensors = {name: tensor for name, tensor in tensors.items() if not _ACTIVATION_SCALES.search(name)}
    # Each packed weight is found by its scales, and takes its tensors out of these.
    unclaimed = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, StoredTensor)}
    scale_names = [name for name in unclaimed if _SCALES.search(name)]
    packed = {}
    for name in scale_names:
        stem = _SCALES.sub("", name)
        if name.endswith(".scales") and f"{stem}.weight" in unclaimed:
            packed[f"{stem}.weight"] = _take_mlx_weight(stem, unclaimed, config_json.get("quantization") or {})
        elif f"{stem}_blocks" in unclaimed:
            packed[stem] = _packed_weight(4, "mxfp4", unclaimed.pop(f"{stem}_blocks"), unclaimed.pop(name))
        elif name.endswith("_scale_inv") and stem in unclaimed:
            packed[stem] = _fp8_weight(unclaimed.pop(stem), unclaimed.pop(name), config_json)
        elif name.endswith(".weight_scale"):
            packed[f"{stem}.weight"] = _take_small_float_weight(stem, unclaimed, config_json)

    dense = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, StoredTensor):
            dense[name] = StoredWeight(tensor.shape, partial(_read, tensor))
        elif name in unclaimed:
            dense[name] = StoredWeight(tensor.shape, partial(_read, tensor), in_file=InFile({"values": tensor}))
    return dense | packed


def _read(tensor: TensorSource, rows: np.ndarray | None) -> np.ndarray:
    if rows is None:
        return tensor.read()
    return tensor.rows(rows)


def _take_mlx_weight(module: str, unclaimed: dict[str, StoredTensor], quantization: JsonObject) -> StoredWeight:
    """Takes the tensors of a module that mlx-lm quantized."""
    if isinstance(quantization.get(module), dict):
        settings = _MLX_DEFAULTS | quantization[module]
    else:
        settings = _MLX_DEFAULTS | quantization
    words = unclaimed.pop(f"{module}.weight")
    scales = unclaimed.pop(f"{module}.scales")
    biases = unclaimed.pop(f"{module}.biases", None)
    global_scale = unclaimed.pop(f"{module}.global_scale", None)

    # A module may have other bits than the config says. With the size of a group, its shapes tell.
    inputs = scales.shape[-1] * settings["group_size"]
    bits = words.shape[-1] * WORD_BITS / inputs
    needs_biases = settings["mode"] == "affine"
    if bits not in BITS or needs_biases != (biases is not None):
        raise MacftError(f"{words.path} packs {module} otherwise than its config says.")
    if global_scale is None:
        return _packed_weight(int(bits), settings["mode"], words, scales, biases)
    return _packed_weight(
        int(bits), settings["mode"], words, scales, biases, read_global_scale=lambda: global_scale.read() / _NVFP4_RANGE
    )


def _take_small_float_weight(module: str, unclaimed: dict[str, StoredTensor], config_json: JsonObject) -> StoredWeight:
    """Takes the tensors of a module that NVIDIA's ModelOpt or compressed-tensors stored as FP4 or FP8."""
    codes = unclaimed.pop(f"{module}.weight_packed", None) or unclaimed.pop(f"{module}.weight")
    scales = unclaimed.pop(f"{module}.weight_scale")

    multiplier = unclaimed.pop(f"{module}.weight_scale_2", None)
    if multiplier:
        return _packed_weight(4, "nvfp4", codes, scales, read_global_scale=multiplier.read)
    divisor = unclaimed.pop(f"{module}.weight_global_scale", None)
    if divisor:
        return _packed_weight(4, "nvfp4", codes, scales, read_global_scale=lambda: 1 / divisor.read())

    if scales.dtype != np.uint8:
        return _fp8_weight(codes, scales, config_json)
    if codes.dtype == np.uint8:
        return _packed_weight(4, "mxfp4", codes, scales)
    return _packed_weight(8, "mxfp8", codes, scales)


def _packed_weight(
    bits: int,
    mode: str,
    words: StoredTensor,
    scales: StoredTensor,
    biases: StoredTensor | None = None,
    read_global_scale: Callable[[], np.ndarray] | None = None,
) -> StoredWeight:
    """Describes a weight that has a scale for each group of inputs: `scales` is (..., outputs, groups).

    NVFP4 has a second, global scale: one for the matrix, or one for each expert.
    """

    def read(rows: np.ndarray | None) -> Quantized:
        scale_values = _read(scales, rows)
        row_shape = scale_values.shape[:-1]
        word_values = _read(words, rows).reshape(*row_shape, -1).view(np.uint32)
        bias_values = _read(biases, rows) if biases else None
        row_scales = None
        if read_global_scale:
            global_scale = np.asarray(read_global_scale(), np.float32)
            trailing_axes = (1,) * len(row_shape)
            row_scales = np.broadcast_to(global_scale.reshape(-1, *trailing_axes), (*row_shape, 1)).copy()
        if mode != "affine":
            scale_values = scale_values.view(np.uint8)
        return Quantized(word_values, scale_values, bias_values, bits, mode, row_scales)

    leading_shape = scales.shape[:-1]
    inputs = words.nbytes * 8 // bits // math.prod(leading_shape)
    packed_bytes = sum(part.nbytes for part in (words, scales, biases) if part)

    in_file = None
    if not read_global_scale:
        words_shape = (*leading_shape, inputs * bits // WORD_BITS)
        parts = {"words": replace(words, dtype=np.dtype(np.uint32), shape=words_shape)}
        if biases:
            parts |= {"scales": scales, "biases": biases}
        else:
            parts["scales"] = replace(scales, dtype=np.dtype(np.uint8))
        in_file = InFile(parts, bits, mode)
    return StoredWeight((*leading_shape, inputs), read, packed_bytes, bits, in_file=in_file)


def _fp8_weight(codes: StoredTensor, scales: StoredTensor, config_json: JsonObject) -> StoredWeight:
    """Describes an FP8 weight, which has one scale for the matrix, for each row or for each tile.

    As it is read, each row is given scales of its own, as in every other format.
    """
    if codes.dtype.name != "float8_e4m3fn" or codes.shape[-1] % _FP8_CODES_PER_WORD:
        raise MacftError(f"{codes.path} has scaled {codes.dtype.name} weights, which macft cannot read.")
    *experts, outputs, inputs = codes.shape
    if len(scales.shape) == len(codes.shape):
        tiles_down, tiles_across = scales.shape[-2:]
    else:
        tiles_down = math.prod(scales.shape[len(experts) :])
        tiles_across = 1

    quantization = config_json.get("quantization_config") or {}
    stated_tile = quantization.get("weight_block_size") or (0, 0)
    tile_height = _tile_side(outputs, tiles_down, stated_tile[0])
    tile_width = _tile_side(inputs, tiles_across, stated_tile[1])
    group_size = math.gcd(tile_width, inputs)

    def read(rows: np.ndarray | None) -> Quantized:
        tile_scales = scales.read()
        if tile_scales.dtype == np.uint8:
            tile_scales = np.exp2(tile_scales - np.float32(_E8M0_BIAS))
        tile_scales = tile_scales.astype(np.float32).reshape(*experts, tiles_down, tiles_across)
        row_indices = np.arange(outputs) if rows is None else rows
        tile_of_each_row = row_indices // tile_height
        tile_of_each_group = np.arange(0, inputs, group_size) // tile_width
        group_scales = tile_scales[..., tile_of_each_row, :][..., tile_of_each_group]
        return Quantized(_read(codes, rows).view(np.uint32), np.ascontiguousarray(group_scales), None, 8, "fp8")

    scale_bytes = np.dtype(np.float32).itemsize * codes.nbytes // group_size
    return StoredWeight(codes.shape, read, codes.nbytes + scale_bytes, 8, is_fp8=True)


def _tile_side(size: int, num_tiles: int, stated_side: int) -> int:
    """Returns a tile's length along one axis. The config's holds only if it gives the right number of tiles."""
    if stated_side and math.ceil(size / stated_side) == num_tiles:
        return stated_side
    return math.ceil(size / num_tiles)

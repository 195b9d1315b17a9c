"""Checkpoints in each format of packed weights.

Each packing function takes a weight's name and dense values, and returns the tensors to store in its place and the
dense values that those stand for.
"""

import json
import math
import shutil
from functools import partial

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
FP8 = ml_dtypes.float8_e4m3fn


def four_bit_codes(random, shape):
    """Returns random E2M1 codes, packed two to a byte, and their values."""
    codes = random.integers(0, 16, shape, np.uint8)
    packed = codes[..., 0::2] | codes[..., 1::2] << 4
    return packed, E2M1[codes]


def mxfp4(name, weight, random):
    """Packs as gpt-oss stores its experts, which when dense are (experts, inputs, outputs)."""
    count, inputs, outputs = weight.shape
    blocks, values = four_bit_codes(random, (count, outputs, inputs // 32, 32))
    exponents = random.integers(120, 123, (count, outputs, inputs // 32), np.uint8)
    scaled = values * np.exp2(exponents - 127.0)[..., None]
    dense = scaled.reshape(count, outputs, inputs).swapaxes(1, 2)
    return {f"{name}_blocks": blocks, f"{name}_scales": exponents}, dense


def nvfp4(name, weight, random, is_compressed_tensors=False):
    codes, values = four_bit_codes(random, weight.shape)
    group_scales = random.uniform(1, 9, (len(weight), weight.shape[1] // 16)).astype(FP8)
    tensor_scale = np.float32(2**-7 * 0.9)
    if is_compressed_tensors:
        stored = {f"{name}_packed": codes, f"{name}_global_scale": np.array([1 / tensor_scale])}
    else:
        stored = {
            name: codes,
            f"{name}_scale_2": np.array(tensor_scale),
            name.replace("weight", "input_scale"): np.array(tensor_scale),
        }
    stored[f"{name}_scale"] = group_scales
    dense = values * np.repeat(group_scales.astype(np.float32), 16, axis=1) * tensor_scale
    return stored, dense


def fp8(suffix, tile):
    """Returns a packing function with one scale for each tile. A side of 0 spans the whole matrix."""

    def pack(name, weight, random):
        tile_shape = [side or size for side, size in zip(tile, weight.shape)]
        tile_counts = [math.ceil(size / side) for size, side in zip(weight.shape, tile_shape)]
        scales = random.uniform(0.5, 2, tile_counts).astype(np.float32) / 99
        scale_of_each_value = np.kron(scales, np.ones(tile_shape))[: len(weight), : weight.shape[1]]
        codes = (weight * 99).astype(FP8)
        stored_scales = scales if any(tile) else scales[0, 0].reshape(())
        return {name: codes, name + suffix: stored_scales}, codes.astype(np.float32) * scale_of_each_value

    return pack


# Each has a family, the checkpoint's `quantization_config`, and a packing function.
FORMATS = {
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}, mxfp4),
    "nvfp4 of ModelOpt": ("mixtral", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4),
    "nvfp4 of compressed-tensors": (
        "llama",
        {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": {"type": "float", "num_bits": 4}}}},
        partial(nvfp4, is_compressed_tensors=True),
    ),
    "fp8 by matrix": ("mistral3", {"quant_method": "fp8"}, fp8("_scale_inv", (0, 0))),
    "fp8 by tile": (
        "qwen3_moe",
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        fp8("_scale_inv", (128, 128)),
    ),
    "fp8 by row": ("llama", {"quant_method": "compressed-tensors"}, fp8("_scale", (1, 0))),
}


def with_tensors(folder, copy, tensors, **config):
    """Copies a model's folder to `copy`, with these tensors for its weights and these changes to its config."""
    shutil.copytree(folder, copy)
    contiguous = {name: np.require(values, requirements="C") for name, values in tensors.items()}
    save_file(contiguous, copy / "model.safetensors", {"format": "pt"})
    original_config = json.loads((folder / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(original_config | config))
    return copy

"""Checkpoints in each format of packed weights."""

import json
import shutil

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
FP8 = ml_dtypes.float8_e4m3fn


def four_bit_codes(random, shape):
    codes = random.integers(0, 16, shape, np.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, E2M1[codes]


def mxfp4(name, weight, random):
    """As gpt-oss stores its experts, which when dense are [experts, inputs, outputs]."""
    count, inputs, outputs = weight.shape
    blocks, values = four_bit_codes(random, (count, outputs, inputs // 32, 32))
    scales = random.integers(120, 123, (count, outputs, inputs // 32), np.uint8)
    dense = (values * np.exp2(scales - 127.0)[..., None]).reshape(count, outputs, inputs).swapaxes(1, 2)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, dense


def nvfp4(name, weight, random, is_compressed_tensors=False):
    codes, values = four_bit_codes(random, weight.shape)
    scales, second = random.uniform(1, 9, (len(weight), weight.shape[1] // 16)).astype(FP8), np.float32(2**-7 * 0.9)
    stored = {name: codes, f"{name}_scale_2": np.array(second), name.replace("weight", "input_scale"): np.array(second)}
    if is_compressed_tensors:
        stored = {f"{name}_packed": codes, f"{name}_global_scale": np.array([1 / second])}
    return stored | {f"{name}_scale": scales}, values * np.repeat(scales.astype(np.float32), 16, axis=1) * second


def fp8(suffix, tile):
    def pack(name, weight, random):
        sides = [side or size for side, size in zip(tile, weight.shape)]
        scales = (
            random.uniform(0.5, 2, [-(-size // side) for size, side in zip(weight.shape, sides)]).astype(np.float32)
            / 99
        )
        spread, codes = np.kron(scales, np.ones(sides))[: len(weight), : weight.shape[1]], (weight * 99).astype(FP8)
        return {name: codes, name + suffix: scales if any(tile) else scales[0, 0].reshape(())}, codes.astype(
            np.float32
        ) * spread

    return pack


FORMATS = {
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}, mxfp4),
    "nvfp4 of ModelOpt": ("mixtral", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4),
    "nvfp4 of compressed-tensors": (
        "llama",
        {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": {"type": "float", "num_bits": 4}}}},
        lambda *given: nvfp4(*given, is_compressed_tensors=True),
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
    shutil.copytree(folder, copy)
    save_file(
        {name: np.require(values, requirements="C") for name, values in tensors.items()},
        copy / "model.safetensors",
        {"format": "pt"},
    )
    (copy / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return copy

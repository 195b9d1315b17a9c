"""Both backends compute with packed weights as they are published."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import macft
from macft.adapters.source import open_source
from macft.models.base import open_model
from macft.models.weights.quantization import Quantized
from macft.models.weights.tensor_files import read_tensors
from macft.tasks.sft import Supervised
from tests.support import oracle
from tests.support.machines import needs_mlx
from tests.support.tiny import as_mlx_lm_runs_it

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


def assert_trains_as(packed, dense, machine, tmp_path):
    source, examples = oracle.random_source(packed, experts=oracle.has_experts(packed)), oracle.random_examples((31, 9))
    stock = oracle.stock_model(dense, oracle.saved(source, tmp_path / "adapter"))
    (loss := oracle.stock_loss(stock, examples)).backward()
    for streamed in (0, 99):
        with oracle.Harness(source, machine, stream=streamed) as ours:
            found = ours.gradient(Supervised(), examples)
        oracle.assert_same_gradient(found, (loss.item(), oracle.stock_gradients(stock)))


@pytest.mark.parametrize("kind", FORMATS)
def test_small_floats(kind, tiny_model, machine, tmp_path, request):
    family, config, pack = FORMATS[kind]
    folder, random = tiny_model(family), np.random.default_rng(0)
    packed, dense = {}, read_tensors(folder / "model.safetensors")
    for name, weight in list(dense.items()):
        is_matrix = weight.ndim == (3 if kind == "mxfp4" else 2) and "vision" not in name
        if is_matrix and "layers" in name and not name.endswith(".gate.weight"):
            stored, values = pack(name, weight, random)
            packed, dense[name] = packed | stored, values.astype(np.float32)
        else:
            packed[name] = weight
    packed = with_tensors(folder, tmp_path / "packed", packed, quantization_config=config)
    dense = with_tensors(folder, tmp_path / "dense", dense)
    assert any(isinstance(weight, Quantized) for _, weight in open_model(str(packed)).weights().block(0))
    assert_trains_as(packed, dense, machine, tmp_path)
    if machine["backend"] == "mlx":
        request.getfixturevalue("as_on_a_mac")
        assert_trains_as(packed, dense, machine, tmp_path)
    else:
        macft.export(packed, to="hf", out="unpacked", dtype="float32")
        for name, values in read_tensors(tmp_path / "unpacked" / "model.safetensors").items():
            np.testing.assert_allclose(values, read_tensors(dense / "model.safetensors")[name], rtol=1e-6)


@needs_mlx
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "gpt_oss", "glm4_moe_lite", "gpt2", "nemotron_h"])
def test_what_mlx_lm_quantized_with_bits_and_groups_mixed_by_layer(family, tiny_model, machine, tmp_path):
    import mlx.core as mx
    from mlx_lm.convert import convert
    from mlx_lm.utils import load_model

    def packing(path, layer):
        mode, bits, group = ways[sum(path.encode()) % len(ways)]
        return {"mode": mode, "bits": bits, "group_size": group} if layer.weight.shape[-1] % group == 0 else False

    ways = [("affine", bits, group) for bits, group in [(2, 32), (3, 64), (4, 128), (5, 32), (6, 64), (8, 64)]]
    ways += [("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)]
    macft.export(tiny_model(family, **as_mlx_lm_runs_it(family)), to="mlx", out="plain")
    convert("plain", str(tmp_path / "packed"), quantize=True, quant_predicate=packing, dtype="float32")
    tokens = np.arange(5, 16)
    expected = np.array(load_model(tmp_path / "packed")[0](mx.array(tokens[None]))[0])
    with oracle.Harness(open_source("packed"), machine) as ours:
        found = ours.logits(oracle.one_example([*tokens.tolist(), 0]))
    np.testing.assert_allclose(found, expected, atol=2e-4)
    if family != "qwen3_5_moe":  # It has no vision part left, for transformers to load.
        macft.export("packed", to="hf", out="dense", dtype="float32")
        assert_trains_as(tmp_path / "packed", tmp_path / "dense", machine, tmp_path)


@needs_mlx
@pytest.mark.parametrize(
    ("family", "bits"), [("qwen3_5_moe", 4), ("gemma4", 3), ("gpt_oss", 6), ("glm4_moe_lite", 5), ("gemma3n_text", 8)]
)
def test_a_quantized_export_runs_in_mlx_lm(family, bits, tiny_model, tmp_path):
    adapter = oracle.saved(oracle.random_source(tiny_model(family, **as_mlx_lm_runs_it(family))), tmp_path / "adapter")
    check = macft.export(adapter, to="mlx", out="out", quantize=bits).check
    assert check["library"] == "mlx-lm" and check["library_gap"] < 1e-3

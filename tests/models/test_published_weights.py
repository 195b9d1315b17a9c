"""Both backends compute with packed weights as they are published."""

import numpy as np
import pytest

import macft
from macft.adapters.source import open_source
from macft.models.base import open_model
from macft.models.weights.quantization import Quantized
from macft.models.weights.tensor_files import read_tensors
from macft.tasks.sft import Supervised
from tests.support import oracle
from tests.support.machines import needs_mlx
from tests.support.packed import FORMATS, with_tensors
from tests.support.tiny import as_mlx_lm_runs_it


def assert_trains_as(packed, dense, machine, tmp_path):
    source = oracle.random_source(packed, experts=oracle.has_experts(packed))
    examples = oracle.random_examples((31, 9))
    stock = oracle.stock_model(dense, oracle.saved(source, tmp_path / "adapter"))
    loss = oracle.stock_loss(stock, examples)
    loss.backward()
    for streamed in (0, 99):
        with oracle.Harness(source, machine, stream=streamed) as ours:
            actual = ours.gradient(Supervised(), examples)
        oracle.assert_same_gradient(actual, (loss.item(), oracle.stock_gradients(stock)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_small_floats(kind, tiny_model, machine, tmp_path, request):
    family, config, pack = FORMATS[kind]
    folder = tiny_model(family)
    random = np.random.default_rng(0)
    packed = {}
    dense = read_tensors(folder / "model.safetensors")
    for name, weight in list(dense.items()):
        is_matrix = weight.ndim == (3 if kind == "mxfp4" else 2) and "vision" not in name
        if is_matrix and "layers" in name and not name.endswith(".gate.weight"):
            stored, values = pack(name, weight, random)
            packed = packed | stored
            dense[name] = values.astype(np.float32)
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


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "gpt_oss", "glm4_moe_lite", "gpt2", "nemotron_h"])
def test_what_mlx_lm_quantized_with_bits_and_groups_mixed_by_layer(family, tiny_model, machine, tmp_path):
    import mlx.core as mx
    from mlx_lm.convert import convert
    from mlx_lm.utils import load_model

    def packing(path, layer):
        mode, bits, group = packings[sum(path.encode()) % len(packings)]
        return {"mode": mode, "bits": bits, "group_size": group} if layer.weight.shape[-1] % group == 0 else False

    packings = [("affine", bits, group) for bits, group in [(2, 32), (3, 64), (4, 128), (5, 32), (6, 64), (8, 64)]]
    packings += [("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)]
    macft.export(tiny_model(family, **as_mlx_lm_runs_it(family)), to="mlx", out="plain")
    convert("plain", str(tmp_path / "packed"), quantize=True, quant_predicate=packing, dtype="float32")
    tokens = np.arange(5, 16)
    expected = np.array(load_model(tmp_path / "packed")[0](mx.array(tokens[None]))[0])
    with oracle.Harness(open_source("packed"), machine) as ours:
        actual = ours.logits(oracle.one_example([*tokens.tolist(), 0]))
    np.testing.assert_allclose(actual, expected, atol=2e-4)
    if family != "qwen3_5_moe":  # It has no vision part left, for transformers to load.
        macft.export("packed", to="hf", out="dense", dtype="float32")
        assert_trains_as(tmp_path / "packed", tmp_path / "dense", machine, tmp_path)


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize(
    ("family", "bits"), [("qwen3_5_moe", 4), ("gemma4", 3), ("gpt_oss", 6), ("glm4_moe_lite", 5), ("gemma3n_text", 8)]
)
def test_a_quantized_export_runs_in_mlx_lm(family, bits, tiny_model, tmp_path):
    adapter = oracle.saved(oracle.random_source(tiny_model(family, **as_mlx_lm_runs_it(family))), tmp_path / "adapter")
    check = macft.export(adapter, to="mlx", out="out", quantize=bits).check
    assert check["library"] == "mlx-lm" and check["library_gap"] < 1e-3

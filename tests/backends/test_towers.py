"""The vision towers and projectors, against transformers' and PEFT's."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from macft.backends.devices import FastPath
from macft.data.images.files import BadImage
from macft.errors import MacftError
from macft.models.base import open_model
from macft.models.weights.quantization import as_float32, quantize
from macft.models.weights.tensor_files import read_tensors, write_tensors
from tests.support import machines, runs, samples, towers
from tests.support.tiny_vision import FAMILIES

KINDS = ["idefics3", "qwen3_vl", "gemma3", "gemma4"]
"""One family for each kind of tower."""


def relative_error(actual, expected):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    assert actual.shape == expected.shape
    return np.abs(actual.astype(np.float32) - expected).max() / np.abs(expected).max()


def features_error(folder, machine, reference_folder=None, **changes):
    reference = towers.reference_model(reference_folder or folder)
    encoder = towers.encoder(folder, machine, **changes)
    images = towers.records(folder)
    return max(relative_error(encoder.get(image), towers.reference_features(reference, image)) for image in images)


def output_gradient(shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def features_and_gradient(folder, machine, adapter, recompute=True, **changes):
    """Returns two images' features, under `features`, and the gradient w.r.t. each of the adapter's tensors."""
    encoder = towers.encoder(folder, machine, adapter, **changes)
    features = []
    for image in towers.records(folder):
        features.append(encoder.get(image).astype(np.float32))
        for _micro_batch in range(2):
            encoder.add_gradient(image, output_gradient(features[-1].shape) / 2)
    return {"features": np.concatenate(features)} | encoder.backward(lambda: None, recompute=recompute)


def as_in_peft(folder, adapter, dtype="float32"):
    model = towers.reference_model(folder, adapter).to(getattr(torch, dtype))
    features = []
    for image in towers.records(folder):
        output = towers.reference_features(model, image).float()
        output.backward(torch.from_numpy(output_gradient(output.shape)))
        features.append(output.detach().numpy())
    gradient = {name: tensor.grad.float().numpy() for name, tensor in towers.trained_parameters(model).items()}
    return {"features": np.concatenate(features)} | gradient


def gradient_error(folder, machine, adapter, **options):
    """Returns the worst error of the adapted tower's features, and of any tensor's gradient."""
    actual = features_and_gradient(folder, machine, adapter, **options)
    expected = as_in_peft(folder, adapter)
    assert actual.keys() == expected.keys()
    return max(relative_error(actual[name], expected[name]) for name in expected)


@pytest.mark.slow_except("idefics3", "qwen3_vl")
@pytest.mark.parametrize("family", FAMILIES)
def test_features_are_those_of_transformers(tiny_vision_model, family, machine):
    assert features_error(tiny_vision_model(family), machine) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        # The published towers of Idefics3 and SmolVLM-2.2B have 26 and 27 patches on a side, and pixels left over.
        ("idefics3", {"vision": {"image_size": 104}, "processor": {"max_image_size": {"longest_edge": 104}}}),
        ("idefics3", {"vision": {"image_size": 24}}),
        ("gemma3", {"vision": {"image_size": 26, "vision_use_head": True}, "processor": {"size": [26, 26]}}),
        ("gemma4", {"vision": {"use_clipped_linears": False, "standardize": False, "hidden_activation": "silu"}}),
        ("qwen3_vl", {"vision": {"deepstack_visual_indexes": [2, 0], "hidden_act": "gelu"}}),
    ],
)
def test_other_configs(tiny_vision_model, family, changes, machine):
    assert features_error(tiny_vision_model(family, **changes), machine) < 2e-5


@pytest.mark.slow_except("qwen3_vl-lora")
@pytest.mark.parametrize("method", ["lora", "dora"])
@pytest.mark.parametrize("family", KINDS)
def test_gradients_are_those_of_peft(tiny_vision_model, family, method, machine):
    folder = tiny_vision_model(family)
    adapter = towers.random_adapter(folder, dora=method == "dora")
    assert gradient_error(folder, machine, adapter, recompute=method == "lora") < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", KINDS)
def test_half_precision_is_as_exact_as_in_transformers(tiny_vision_model, family, dtype, machine):
    folder = tiny_vision_model(family)
    machine |= {"dtype": dtype}
    is_upcast = dtype == "float16" and family.startswith("gemma")
    features = towers.encoder(folder, machine).get(towers.records(folder)[0])
    assert features.dtype.name == ("float32" if is_upcast else dtype)

    adapter = towers.random_adapter(folder)
    exact = as_in_peft(folder, adapter)

    def errors(arrays):
        distances = {name: np.square(arrays[name] - exact[name]).sum() for name in exact}
        return np.sqrt([distances.pop("features"), sum(distances.values())])

    ours = errors(features_and_gradient(folder, machine, adapter))
    assert np.all(ours < 2 * errors(as_in_peft(folder, adapter, dtype)))


@pytest.mark.slow
@pytest.mark.parametrize("is_fused", [True, False])
def test_attention_in_slices_of_queries(tiny_vision_model, machine, is_fused, monkeypatch):
    """Gemma 4 has more patches than a slice has queries, and fewer key heads than heads."""
    monkeypatch.setattr("macft.backends.torch.layers.vision._MIN_PATCHES_FOR_ONEDNN", 0)
    monkeypatch.setattr("macft.backends.torch.layers.vision._SCORES_AT_ONCE", 0)
    monkeypatch.setattr("macft.backends.torch.kernels.matmul.mkl_is_slow", torch.backends.mkldnn.is_available)
    folder = tiny_vision_model("gemma4")
    assert max(image.token_count for image in towers.records(folder)) * 4 > 256
    failed = frozenset() if is_fused else frozenset({FastPath.FUSED_ATTENTION})
    assert gradient_error(folder, machine, towers.random_adapter(folder), failed=failed) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("is_broken", [False, True])
def test_fused_attention_on_metal_is_checked(tiny_vision_model, simulated_mac, is_broken, monkeypatch, capsys):
    simulated_mac()
    from macft.backends.mlx.vision import checks, layers

    calls = []

    def sdpa(q, k, v, scale, mask, real=layers.sdpa, **options):
        calls.append(q.shape[2])
        return real(q, k, v, scale, "causal" if is_broken else mask, **options)

    monkeypatch.setattr(layers, "sdpa", sdpa)
    monkeypatch.setattr(checks, "_fused_attention_passes", checks._fused_attention_passes.__wrapped__)
    folder = tiny_vision_model("qwen3_vl", vision={"num_heads": 1})
    machine = {"backend": "mlx", "device": "gpu", "dtype": "float32"}
    assert gradient_error(folder, machine, towers.random_adapter(folder)) < 1e-4
    assert (set(calls) == {checks._PATCHES}) == is_broken
    assert ("fails its self-check" in capsys.readouterr().err) == is_broken


def as_mlx_vlm_converts_it(folder, target, family, bits):
    """Writes the model under mlx-vlm's names and axes. Returns a second copy with the values that this one has."""
    names = {
        "model.text_model.": "language_model.",
        "model.language_model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
        "model.visual.": "vision_tower.",
        "vision_tower.": "vision_tower.vision_model.",
        "model.": "",
    }
    converted = {}
    rounded = {}
    for name, values in read_tensors(folder / "model.safetensors").items():
        rounded[name] = values
        old = next((old for old in names if name.startswith(old)), "")
        mlx_name = names.get(old, "") + name.removeprefix(old)
        if bits and name.endswith(".weight") and values.ndim == 2 and values.shape[1] % 64 == 0:
            packed = quantize(values, bits)
            converted |= packed.tensors(mlx_name.removesuffix(".weight"))
            rounded[name] = as_float32(packed)
        else:
            converted[mlx_name] = np.moveaxis(values, 1, -1) if values.ndim > 3 else values
    reference = shutil.copytree(folder, target / "reference")
    write_tensors(reference / "model.safetensors", rounded)
    mlx_folder = shutil.copytree(folder, target / family)
    write_tensors(mlx_folder / "model.safetensors", converted, "mlx")
    if bits:
        config = json.loads((folder / "config.json").read_text()) | {"quantization": {"bits": bits, "group_size": 64}}
        (mlx_folder / "config.json").write_text(json.dumps(config))
    return mlx_folder, reference


@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("family", KINDS)
def test_checkpoints_of_mlx_vlm(tiny_vision_model, family, bits, machine, tmp_path):
    folder = tiny_vision_model(family, vision={"use_clipped_linears": False}) if family == "gemma4" else None
    converted, reference = as_mlx_vlm_converts_it(folder or tiny_vision_model(family), tmp_path, family, bits)
    assert features_error(converted, machine, reference) < 2e-5
    # The same names and axes come back for an export.
    weights = open_model(str(converted)).weights()
    stored = read_tensors(converted / "model.safetensors")
    for name in weights.spec.tower_shapes.tensors:
        ((mlx_name, values),) = weights.spec.mlx_layout.to_mlx(name, as_float32(weights.weight(name)))
        assert mlx_name in stored
        assert weights.stored[name].bits or np.array_equal(values, stored[mlx_name])


@pytest.mark.slow
def test_the_text_model_of_mlx_vlms_idefics3(tiny_vision_model, machine, tmp_path):
    """Its head lies within its root, unlike in any of mlx-lm's models."""
    rows = samples.write_rows(tmp_path / "rows.jsonl", samples.chats()[:2])

    def loss(folder):
        return runs.macft_cli("eval", folder, "--data", rows, *runs.machine_words(machine), "--json").json["loss"]

    converted, reference = as_mlx_vlm_converts_it(tiny_vision_model(), tmp_path, "idefics3", bits=4)
    assert loss(converted) == pytest.approx(loss(reference), abs=1e-4)


@pytest.mark.slow
def test_gemma_3_as_it_was_published(tiny_vision_model, tmp_path):
    def with_older_names(tensors):
        return {name.replace("vision_tower.", "vision_tower.vision_model."): tensors[name] for name in tensors}

    folder = tiny_vision_model("gemma3")
    older = towers.with_tensors(folder, tmp_path / "older", with_older_names)
    assert features_error(older, machines.TORCH, folder) < 2e-5
    weights = open_model(str(older)).weights()
    published = weights.layout.publish((name, np.zeros(1)) for name in weights.stored)
    assert {name for name, _ in published} == read_tensors(older / "model.safetensors").keys()


@pytest.mark.parametrize(
    ("dropped", "message"), [(("vision_model", "connector"), "only the text part"), (("fc2.bias",), "lacks the tensor")]
)
def test_a_missing_tower_is_refused(tiny_vision_model, dropped, message, tmp_path):
    def without(tensors):
        return {name: values for name, values in tensors.items() if not any(part in name for part in dropped)}

    folder = towers.with_tensors(tiny_vision_model(), tmp_path / "model", without)
    with pytest.raises(MacftError, match=message):
        towers.encoder(folder, machines.TORCH).get(towers.records(folder)[0])


@pytest.mark.slow_except("gemma3")
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "gemma4"])
def test_a_config_that_mlx_lm_has_stripped_of_its_tower_takes_no_images(tiny_vision_model, family, tmp_path):
    folder = shutil.copytree(tiny_vision_model(family), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["vision_config"]
    (folder / "config.json").write_text(json.dumps(config))
    assert open_model(str(folder)).spec.vision is None
    with pytest.raises(BadImage, match="lacks its vision tower"):
        towers.records(folder)


def test_pixels_that_do_not_fit_the_tower_are_refused(tiny_vision_model):
    folder = tiny_vision_model()
    image = towers.records(folder)[0]
    with pytest.raises(MacftError, match="does not fit its vision tower"):
        towers.encoder(folder, machines.TORCH).get(replace(image, token_count=image.token_count + 4))


def test_equal_tiles_are_encoded_once(tiny_vision_model, monkeypatch):
    from macft.backends.torch.tower import TorchTower

    folder = tiny_vision_model()
    image = towers.records(folder)[0]
    inputs = image.pixel_inputs()
    inputs["pixel_values"][0, 1:3] = 1
    image = replace(image, pixel_inputs=lambda: inputs)
    tiles = []
    encode_tile = TorchTower._encode_tile
    monkeypatch.setattr(TorchTower, "_encode_tile", lambda self, tile: tiles.append(tile) or encode_tile(self, tile))
    features = towers.encoder(folder, machines.TORCH).get(image)
    assert len(tiles) == inputs["pixel_values"].shape[1] - 1
    assert relative_error(features, towers.reference_features(towers.reference_model(folder), image)) < 2e-5

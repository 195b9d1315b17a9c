"""Exports of runs that had images, in the libraries that they are for."""

import base64
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.numpy import load_file, save_file

import macft
from benchmarks.llama_cpp import llama_cpp_image_answer
from macft.adapters.adapter import B
from macft.convert.formats.registry import FORMATS
from macft.convert.gguf import projector
from macft.data.examples import Examples
from macft.models.base import open_model
from macft.models.vision.processor_files import with_image_size
from tests.convert import image_runs
from tests.convert.image_runs import QUESTION, last_log_probs, picture_file, stock_inputs, train_on_images
from tests.convert.programs import MEDIA_MARKER, llama_server, needs_llama_cpp, needs_ollama, ollama_server
from tests.support import oracle, runs, tiny_vision
from tests.support.machines import needs_mlx

pytestmark = pytest.mark.slow
# It is never imported here, since it would change transformers for the other tests.
needs_mlx_vlm = pytest.mark.skipif(not find_spec("mlx_vlm"), reason="mlx-vlm is not installed")


@pytest.fixture(scope="module")
def image_run(tmp_path_factory):
    """Gives a family's base, and a run on it that has adapted the tower too."""
    made = {}

    def get(family="idefics3"):
        if family not in made:
            made[family] = train_on_images(tmp_path_factory.mktemp(family), family)
        return made[family]

    return get


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_a_merged_model_gives_in_transformers_what_its_adapter_gives_in_peft(family, image_run):
    base, run = image_run(family)
    check = macft.export(run, to="hf", out="out").check
    assert check["image_library"] == "transformers" and max(check["image_gap"], check["image_library_gap"]) < 1e-4

    inputs = stock_inputs(Path("out"), picture_file("new.png", family, seed=9))
    expected = last_log_probs(oracle.stock_model(base, run / "adapter"), inputs)
    np.testing.assert_allclose(last_log_probs(oracle.stock_model("out"), inputs), expected, atol=2e-4)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4"])
def test_an_adapter_is_checked_with_an_image_in_peft(family, image_run):
    _, run = image_run(family)
    check = macft.export(run, to="peft", out="out").check
    assert check["image_library"] == "peft" and check["image_library_gap"] < 1e-4


@needs_mlx_vlm
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_26b"])
def test_an_mlx_export_is_checked_with_an_image_in_mlx_vlm(family, image_run):
    _, run = image_run(family)
    check = macft.export(run, to="mlx", out="out").check
    assert check["image_library"] == "mlx-vlm" and check["image_gap"] < 1e-4 and check["image_library_gap"] < 5e-3
    assert check["library"] == (None if family == "idefics3" else "mlx-lm")


@needs_mlx
def test_an_mlx_export_goes_back_to_transformers_with_its_tower(image_run):
    macft.export(image_run("gemma3")[1], to="mlx", out="mlx")
    assert macft.export("mlx", to="hf", out="hf").check["image_library_gap"] < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_classifier_of_pictures_is_checked_with_one_in_transformers(family, image_run, tmp_path):
    labels = {"task": "classify", "data__text_column": "prompt", "data__label_column": "completion"}
    _, run = train_on_images(tmp_path, family, image_run(family)[0], **labels)
    for to in ("peft", "hf"):
        assert macft.export(run, to=to, out=to).check["image_library_gap"] < 1e-4


@needs_mlx_vlm
@pytest.mark.parametrize("family", ["gemma3", "smolvlm"])
def test_a_quantized_export_with_a_tied_head_loads_in_mlx_vlm(family, tmp_path, plain_rounding):
    base = image_runs.make_base(tmp_path, family)
    config = json.loads((base / "config.json").read_text())
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = True
    (base / "config.json").write_text(json.dumps(config))
    tensors = load_file(base / "model.safetensors")
    save_file({name: values for name, values in tensors.items() if "lm_head" not in name}, base / "model.safetensors")
    assert open_model(str(base)).spec.tie_word_embeddings
    assert macft.export(base, to="mlx", out="out", quantize=4).check["image_library"] == "mlx-vlm"


def masks_that_open_an_image(config, inputs):
    """Returns each kind of layer's additive mask, (1, 1, tokens, tokens), if an image's tokens all see each other."""
    is_image = inputs["input_ids"][0] == config.image_token_id
    positions = torch.arange(len(is_image))
    distances = positions[:, None] - positions
    full = (distances >= 0) | (is_image[:, None] & is_image)
    sliding = full & (distances < config.text_config.sliding_window)
    masks = {"full_attention": full, "sliding_attention": sliding}
    return {kind: torch.where(mask, 0.0, -torch.inf)[None, None] for kind, mask in masks.items()}


@needs_llama_cpp
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_26b"])
def test_llama_cpp_gives_transformers_probabilities_after_an_image(family, image_run):
    base, run = image_run(family)
    macft.export(run, to="gguf", out="out")
    image = picture_file("new.png", family, seed=9)
    # The texts make the same tokens on both sides, where llama.cpp's markers differ from transformers'.
    ours, theirs = {
        "idefics3": (MEDIA_MARKER, "\n\n<image>"),
        "gemma3": (f"\n\n{MEDIA_MARKER}\n\n", "<start_of_image>"),
        "gemma4": (MEDIA_MARKER, "<|image|>"),
        "gemma4_26b": (MEDIA_MARKER, "<|image|>"),
    }.get(family, (MEDIA_MARKER, "<|vision_start|><|image_pad|><|vision_end|>"))
    shutil.copy(base / "config.json", shutil.copytree(run / "adapter", "processor"))
    inputs = stock_inputs(Path("processor"), image, f"Look{theirs}{QUESTION}")
    model = oracle.stock_model(base, run / "adapter")
    expected = [last_log_probs(model, inputs)]
    if family.startswith("gemma4"):
        # Build 9222 has the projector's norm after its linear layer, and lets an image's tokens see each other in
        # every layer, even in the E series. Later builds have mended first the one and then the other.
        inputs_of_old_builds = {**inputs, "attention_mask": masks_that_open_an_image(model.config, inputs)}
        expected.append(last_log_probs(model, inputs_of_old_builds))
        projection = model.get_base_model().model.embed_vision
        linear = projection.embedding_projection
        projection.forward = lambda inputs_embeds: projection.embedding_pre_projection_norm(linear(inputs_embeds))
        expected.append(last_log_probs(model, inputs_of_old_builds))

    flags = projector.token_limit_flags(Path("out/mmproj-model.gguf"))
    with llama_server("out/model.gguf", "--mmproj", "out/mmproj-model.gguf", *flags) as server:
        token_ids, log_probs = server.top_tokens(f"Look{ours}{QUESTION}", image)
    gaps = [np.abs(log_probs - values[token_ids]).max() for values in expected]
    assert min(gaps) < 0.02, gaps


@needs_llama_cpp
@needs_ollama
def test_a_4_bit_export_tells_its_pictures_apart_in_llama_cpp_and_ollama(tmp_path):
    _, run = train_on_images(tmp_path, "idefics3", count=2, quantize=4, train__steps=60, train__learning_rate=3e-3)
    macft.export(run, to="gguf", out="tuned.gguf", quantize=4)
    with ollama_server(tmp_path) as ollama:
        ollama.create("tuned", "Modelfile")
        for name, answer in (("0.png", "The sun."), ("1.png", "A star.")):
            assert llama_cpp_image_answer(Path("tuned.gguf"), Path(name), QUESTION, 16) == answer
            message = {
                "role": "user",
                "content": QUESTION,
                "images": [base64.b64encode(Path(name).read_bytes()).decode()],
            }
            assert ollama.ask("chat", "tuned", messages=[message])["message"]["content"].strip() == answer


@pytest.mark.parametrize("to", ["peft", "hf", "mlx", "gguf"])
def test_the_check_fails_if_one_of_the_towers_layers_loses_its_lora(to, image_run, monkeypatch):
    _, run = image_run()
    write = FORMATS[to].write

    def write_without_one_update(request, folder):
        adapter = request.source.adapter
        name = next(name for name in adapter.tensors if "vision_model" in name and name.endswith(B))
        adapter = replace(adapter, tensors=adapter.tensors | {name: 0 * adapter.tensors[name]})
        write(replace(request, source=replace(request.source, adapter=adapter)), folder)

    monkeypatch.setattr(FORMATS[to], "write", write_without_one_update)
    with pytest.raises(macft.MacftError, match=r"failed its check.*vision_model"):
        macft.export(run, to=to, out="out")
    assert not Path("out").exists()


def test_the_check_fails_if_the_towers_config_is_wrong(image_run, monkeypatch):
    _, run = image_run()
    write = FORMATS["hf"].write

    def write_another_activation(request, folder):
        write(request, folder)
        config = json.loads((folder / "config.json").read_text())
        config["vision_config"]["hidden_act"] = "relu"
        (folder / "config.json").write_text(json.dumps(config))

    monkeypatch.setattr(FORMATS["hf"], "write", write_another_activation)
    with pytest.raises(macft.MacftError, match="failed its check"):
        macft.export(run, to="hf", out="out")


def test_a_tower_that_llama_cpp_would_run_otherwise_is_refused(tmp_path):
    base = image_runs.make_base(tmp_path, "idefics3", vision={"hidden_act": "relu"})
    with pytest.raises(macft.MacftError, match="would ignore its vision tower's hidden_act"):
        macft.export(base, to="gguf", out="out")


@pytest.mark.parametrize("to", ["mlx-adapter", "gguf-adapter"])
def test_a_format_with_no_tower_refuses_its_lora(to, image_run):
    with pytest.raises(macft.MacftError, match="vision tower"):
        macft.export(image_run("qwen3_vl")[1], to=to, out="out")


def test_a_run_on_text_alone_exports_no_tower(image_run, train):
    base, _ = image_run("qwen3_vl")
    check = macft.export(train(model=base, train__steps=1), to="gguf", out="out").check
    assert check["image_gap"] is None and not list(Path("out").glob("mmproj*"))


def test_the_projector_beside_a_file_is_replaced_only_while_it_is_macfts(image_run):
    _, run = image_run()
    macft.export(run, to="gguf", out="my.gguf", quantize=4, separate_adapter=True)
    assert {path.name for path in Path().glob("*.gguf")} == {"my.gguf", "my-lora.gguf", "mmproj-my.gguf"}
    assert not any("vision" in tensor.name for tensor in gguf.GGUFReader("my-lora.gguf").tensors)

    macft.export(run, to="gguf", out="my.gguf", overwrite=True)
    assert {path.name for path in Path().glob("*.gguf")} == {"my.gguf", "mmproj-my.gguf"}
    assert "FROM ./mmproj-my.gguf\n" in Path("Modelfile").read_text()

    Path("mmproj-my.gguf").write_text("mine")
    with pytest.raises(macft.MacftError, match=r"mmproj-my\.gguf"):
        macft.export(run, to="gguf", out="my.gguf", overwrite=True)
    assert Path("mmproj-my.gguf").read_text() == "mine"
    assert runs.macft_cli("push", "my.gguf", "someone/tuned").refused("its projector mmproj-my.gguf is gone")


@needs_mlx
@pytest.mark.parametrize("task", ["sft", "grpo"])
def test_a_quantized_export_is_calibrated_and_measured_on_the_runs_own_images(task, image_run, tmp_path):
    base, _ = image_run()
    sampling = {"reward": "f1", "train__group_size": 2, "train__max_new_tokens": 3} if task == "grpo" else {}
    _, run = train_on_images(tmp_path, "idefics3", base, count=8, task=task, data__valid=0.25, **sampling)
    # The rows differ only in their images.
    assert len(Examples.load(run / "calibration.safetensors").used_images()) == 6
    for picture in tmp_path.glob("*.png"):
        picture.unlink()

    check = macft.export(run, to="mlx", out="out", quantize=8).check
    assert (check["checked_on"], check["rows"]) == ("validation rows", 2)
    assert check["kl_divergence"] < 2e-3 and check["image_gap"] < 0.1
    if task == "sft":
        losses = check["metrics"]["loss"]
        assert losses["run"] == pytest.approx(macft.load(run).evaluate()["loss"], rel=1e-4)
        assert losses["export"] == pytest.approx(losses["run"], rel=0.02)


@pytest.mark.parametrize("to", ["peft", "hf", pytest.param("mlx", marks=needs_mlx_vlm), "gguf"])
def test_the_cards_snippet_asks_about_an_image(to, image_run, hub, capsys):
    base, run = image_run()
    source = run if to == "peft" else macft.export(run, to=to, out="my.gguf" if to == "gguf" else "out").out
    assert runs.macft_cli("push", source, "someone/tuned", "--base", "owner/base").status == 0
    card = ModelCard(hub.files["README.md"].decode())
    if to == "gguf":
        assert {"my.gguf", "mmproj-my.gguf"} <= hub.files.keys() and '--mmproj "mmproj-my.gguf"' in card.text
        return
    assert card.data.pipeline_tag == "image-text-to-text" and "at most 16 pixels" in card.text

    # Folders with the repositories' names stand in for downloading them.
    shutil.copytree(base, "owner/base")
    Path("someone/tuned").mkdir(parents=True)
    for name, content in hub.files.items():
        Path("someone/tuned", name).write_bytes(content)
    image = picture_file("picture.jpg", "idefics3")
    snippet = re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1]
    if to == "mlx":
        printed = subprocess.run([sys.executable, "-c", snippet], capture_output=True, text=True, check=True).stdout
    else:
        capsys.readouterr()
        exec(snippet, {})
        printed = capsys.readouterr().out
    expected = macft.load(run).generate("Describe this image.", images=[image], max_tokens=3)
    assert printed.strip().startswith(expected.strip().rstrip("\ufffd"))


@pytest.mark.parametrize(
    ("family", "image_size", "expected"),
    [
        ("qwen3_vl", 24, {"size": {"shortest_edge": 256, "longest_edge": 576}, "max_pixels": 576}),
        ("qwen3_vl", 800, {"size": {"shortest_edge": 256, "longest_edge": 1600}}),
        ("gemma4", 88, {"max_soft_tokens": 140}),
        ("gemma4", 800, {"max_soft_tokens": 280}),
    ],
)
def test_a_processor_that_limits_the_area_gets_that_of_the_runs_largest_image(family, image_size, expected, image_run):
    base, _ = image_run(family)
    settings = json.loads((base / "preprocessor_config.json").read_text()) | {"max_soft_tokens": 280}
    assert with_image_size(settings, open_model(str(base)).spec.vision, image_size).items() >= expected.items()

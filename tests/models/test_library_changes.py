"""A release of mlx-lm or transformers that macft has not met must never change the model silently."""

import inspect
import re
import textwrap
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

import macft
from macft.backends import load_checks, versions
from macft.backends.choice import choose_device, load_model_runner
from macft.backends.load_spec import LoadSpec
from macft.backends.placement import place
from macft.recipe import Machine
from macft.tasks.sft import Supervised
from tests.support import oracle, runs, tiny, vision_oracle
from tests.support.machines import MLX, TORCH, needs_mlx

ROOT = Path(__file__).parents[2]
TESTED = dict(versions.TESTED)
QUICK_FAMILIES = ("llama", "qwen3_5_moe_text", "gemma3n_text", "bert")


@pytest.fixture
def release(monkeypatch):
    """Edits a method's source, as a new release might. `names` are added to its module."""

    def edit(method, old, new, **names):
        module_name, class_name, name = method.rsplit(".", 2)
        module = import_module(module_name)
        owner = getattr(module, class_name)
        source = textwrap.dedent(inspect.getsource(inspect.unwrap(getattr(owner, name))))
        assert old in source
        for key, value in names.items():
            monkeypatch.setattr(module, key, value, raising=False)
        edited = {}
        exec(source.replace(old, new).replace("super()", f"super({class_name}, self)"), vars(module), edited)
        monkeypatch.setattr(owner, name, edited[name])

    return edit


@pytest.fixture
def untested_versions(monkeypatch):
    monkeypatch.setattr(versions, "TESTED", dict.fromkeys(TESTED, ("0.1",)))


def gradient(folder, machine):
    with oracle.Harness(oracle.random_source(folder), machine) as ours:
        return ours.gradient(Supervised(), oracle.random_examples())


@needs_mlx
def test_an_aliased_import_changes_nothing(tiny_model, release):
    from mlx_lm.models.base import scaled_dot_product_attention

    expected = gradient(tiny_model("qwen3"), TORCH)
    method = "mlx_lm.models.qwen3.Attention.__call__"
    release(method, "scaled_dot_product_attention(", "sdpa(", sdpa=scaled_dot_product_attention)
    oracle.assert_same_gradient(gradient(tiny_model("qwen3"), MLX), expected)


@needs_mlx
@pytest.mark.parametrize(
    ("family", "changes", "method", "called", "home", "named"),
    [
        ("qwen3", {}, "qwen3.Attention", "scaled_dot_product_attention", "base", "the attention function"),
        ("gpt_neox", {}, "gpt_neox.Attention", "scaled_dot_product_attention", "base", "the attention function"),
        ("llama", {"hidden_act": "gelu"}, "llama.MLP", "swiglu", "activations", "the activation function"),
        ("qwen3_5_text", {}, "qwen3_5.GatedDeltaNet", "gated_delta_update", "gated_delta", "its recurrence"),
    ],
)
def test_mlx_lm_going_round_a_function_is_refused(family, changes, method, called, home, named, tiny_model, release):
    home = import_module(f"mlx_lm.models.{home}")
    release(f"mlx_lm.models.{method}.__call__", f"{called}(", f"home.{called}(", home=home)
    with pytest.raises(macft.MacftError, match=f"does not call .*{named}"):
        gradient(tiny_model(family, **changes), MLX)


@needs_mlx
def test_a_rope_under_another_name_is_refused(tiny_model, release):
    for method in ("__init__", "__call__"):
        release(f"mlx_lm.models.qwen3.Attention.{method}", "self.rope", "self.rotary")
    with pytest.raises(macft.MacftError, match=r"rotary embedding.*pip install mlx-lm=="):
        gradient(tiny_model("qwen3"), MLX)


@pytest.mark.parametrize("machine", [TORCH, pytest.param(MLX, marks=needs_mlx)], ids=["torch", "mlx"])
def test_a_convolution_that_macft_does_not_find_is_refused(machine, tiny_model, monkeypatch):
    folder = tiny_model("lfm2")
    if machine == MLX:
        monkeypatch.setattr("macft.backends.mlx.blocks._holds_convolution", lambda _: False)
    else:
        monkeypatch.setattr("macft.backends.torch.call_check.find_mixer", lambda _: None)
    with pytest.raises(macft.MacftError, match="its convolution"):
        gradient(folder, machine)


@pytest.mark.parametrize(
    ("method", "old", "new", "named"),
    [
        ("Attention", "self.config._attn_implementation", "'eager'", "the attention function"),
        ("MLP", "self.up_proj(x)", "(x @ self.up_proj.weight.T)", "its layer mlp.up_proj"),
    ],
)
def test_transformers_going_round_a_replacement_stops_the_run(method, old, new, named, tiny_model, chats, release):
    folder = tiny_model("qwen3")
    release(f"transformers.models.qwen3.modeling_qwen3.Qwen3{method}.forward", old, new)
    words = f"model={folder}", f"data.train={chats}", *runs.machine_words(TORCH)
    assert runs.macft_cli("train", *words).refused(named, "pip install transformers==")


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family in QUICK_FAMILIES else pytest.mark.slow)
        for family in tiny.DECODERS + tiny.ENCODERS
    ],
)
def test_a_verified_family_is_checked_once_with_untested_libraries(
    family, tiny_model, machine, untested_versions, capsys
):
    labels = ["a", "b"] if family in tiny.ENCODERS else None
    for _ in range(2):
        with oracle.Harness(oracle.random_source(tiny_model(family), labels), machine):
            pass
    said = capsys.readouterr().err
    assert said.count("macft was not tested with") == 1 and "not verified" not in said


def test_with_tested_libraries_it_is_not(llama, machine, monkeypatch):
    monkeypatch.setattr(load_checks, "_Trial", None)
    assert macft.load(llama, machine=machine).generate("Hello", max_tokens=1) is not None


@pytest.mark.parametrize("layers", [None, range(1)], ids=["whole", "one rank's part"])
def test_tokens_that_mix_outside_attention_are_caught(layers, llama, machine, release, untested_versions):
    if machine["backend"] == "mlx":
        release("mlx_lm.models.llama.MLP.__call__", "self.up_proj(x)", "self.up_proj(x - x.mean(0))")
    else:
        method = "transformers.models.llama.modeling_llama.LlamaMLP.forward"
        release(method, "self.up_proj(x)", "self.up_proj(x - x.mean(1))")
    source, device = oracle.random_source(llama), choose_device(Machine(**machine))
    placement = place(source.model.spec, device, 0, layers)
    with pytest.raises(macft.MacftError, match=r"depends on the tokens after it.*not tested with"):
        load_model_runner(LoadSpec(source.model.weights(4), source.adapter, device, True, placement=placement))


def test_the_oldest_tested_versions_are_the_oldest_allowed():
    oldest = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / ".ci" / "oldest.txt").read_text(), re.MULTILINE))
    assert oldest == {name: tested[0] for name, tested in TESTED.items()}
    requirements = " ".join(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    for name, version in oldest.items():
        assert re.search(rf" {name}>=([\d.]+)", requirements)[1] in (version, version.removesuffix(".0"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method", "old", "new", "problem"),
    [
        ("qwen3_vl", "Qwen3VLTextModel._deepstack_process", " + visual_embeds", "", "deepstack features"),
        (
            "qwen3_vl",
            "Qwen3VLTextRotaryEmbedding.forward",
            "position_ids[..., None]",
            "position_ids[[0] * 3, ..., None]",
            "rows and columns",
        ),
    ],
)
def test_a_release_that_mistreats_images_still_serves_for_text(
    family, method, old, new, problem, tiny_vision_model, release, untested_versions
):
    folder = tiny_vision_model(family)
    examples = vision_oracle.examples_of(vision_oracle.encoded(folder))
    release(f"transformers.models.{family}.modeling_{family}.{method}", old, new)
    with oracle.Harness(oracle.random_source(folder), TORCH) as ours:
        ours.gradient(Supervised(), oracle.random_examples())
        with pytest.raises(macft.MacftError, match=f"with images: .*{problem}.*pip install"):
            ours.gradient(Supervised(), examples)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4"])
def test_images_pass_the_check_on_loading(family, tiny_vision_model, machine, untested_versions):
    with oracle.Harness(oracle.random_source(tiny_vision_model(family)), machine) as ours:
        assert ours.model_runner.image_refusal is None

"""Kernels from flash-linear-attention, mamba-ssm and causal-conv1d are used only once they have passed their check.

Those packages need a GPU. Here, stand-ins for them are bound to the models' code by transformers' own decorator.
"""

import sys
from collections import Counter
from dataclasses import replace
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
from transformers.integrations import hub_kernels

from macft.backends.choice import choose_device
from macft.backends.devices import KERNEL_PACKAGES, Device, FastPath, fast_paths_for
from macft.backends.self_check import runner
from macft.backends.torch.kernels import packages
from macft.models.base import open_model
from macft.models.spec import spec_from_config
from macft.recipe import Machine
from macft.tasks.sft import Supervised
from tests.support import oracle, runs
from tests.support.machines import TORCH, needs_cuda
from tests.support.self_checks import after_check_of

CARD = Device("torch", "cuda:0", "bfloat16", 1 << 34, "a card")
# For each path, the family whose code its check calls.
CHECKED_WITH = {
    FastPath.FLA_GATED_DELTA: "qwen3_5",
    FastPath.FLA_KDA: "kimi_linear",
    FastPath.MAMBA_SCAN: "mamba",
    FastPath.MAMBA2_SCAN: "mamba2",
    FastPath.CAUSAL_CONV1D: "qwen3_5",
}


def library_code(family):
    return import_module(f"transformers.models.{family}.modeling_{family}")


@pytest.fixture
def install(monkeypatch):
    """Returns a function that installs a path's kernels for a family, and returns the count of their calls."""
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {})
    monkeypatch.setattr(hub_kernels, "_KERNELS_INTERNAL_PATH_MAPPINGS", {})

    def install_kernels(path, family, wrong_kernel=None):
        package = ModuleType(KERNEL_PACKAGES[path].module)
        package.__spec__ = ModuleSpec(package.__name__, None, origin="a stand-in")
        monkeypatch.setitem(sys.modules, package.__name__, package)
        calls = Counter()
        for name, value in list(vars(library_code(family)).items()):
            dispatcher = packages.as_dispatcher(value)
            if dispatcher and dispatcher.kernel_name in packages._KERNEL_NAMES[path]:
                setattr(package, dispatcher.kernel_name, stand_in(dispatcher, calls, wrong_kernel))
                bind = hub_kernels.use_kernel_func_from_hub_with_fallback(dispatcher.kernel_name, package.__name__)
                monkeypatch.setattr(library_code(family), name, bind(dispatcher.reference))
        return calls

    return install_kernels


def stand_in(dispatcher, calls, wrong_kernel):
    """Returns a kernel that computes as the reference does, but on too large an input if it is the wrong one."""

    @wraps(dispatcher.reference)
    def kernel(first, *args, **options):
        calls[dispatcher.kernel_name] += 1
        if dispatcher.kernel_name == wrong_kernel:
            first = first + 0.5
        return dispatcher.reference(first, *args, **options)

    return kernel


@pytest.mark.slow_except("FLA_GATED_DELTA")
@pytest.mark.parametrize("path", CHECKED_WITH, ids=lambda path: path.name)
def test_a_right_kernel_passes_and_each_wrong_one_fails(path, install, monkeypatch, capsys):
    kernel_names = packages._KERNEL_NAMES[path]
    for wrong_kernel in (*kernel_names, None):
        calls = install(path, CHECKED_WITH[path], wrong_kernel)
        assert after_check_of(path, "bfloat16", monkeypatch).uses(path) == (wrong_kernel is None)
        assert calls.keys() == set(kernel_names)
        assert (f"a slower way is taken: {path} (its results are" in capsys.readouterr().err) == bool(wrong_kernel)


def test_a_package_that_does_not_import_is_reported(monkeypatch, capsys):
    if KERNEL_PACKAGES[FastPath.FLA_GATED_DELTA].is_installed():
        pytest.skip("flash-linear-attention is installed")
    assert not after_check_of(FastPath.FLA_GATED_DELTA, "float32", monkeypatch).uses(FastPath.FLA_GATED_DELTA)
    assert "transformers could not import chunk_gated_delta_rule" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "code_of", "path"),
    [
        ("qwen3_5_text", "qwen3_5", FastPath.FLA_GATED_DELTA),
        ("nemotron_h", "nemotron_h", FastPath.MAMBA2_SCAN),
        ("lfm2", "lfm2", FastPath.CAUSAL_CONV1D),
        ("mamba", "mamba", FastPath.MAMBA_SCAN),
    ],
)
def test_a_model_calls_a_kernel_only_if_it_passed(family, code_of, path, install, tiny_model):
    source = oracle.random_source(tiny_model(family))
    examples = oracle.random_examples()
    assert path in fast_paths_for(source.model.spec)

    def gradient(**device_changes):
        with oracle.Harness(source, TORCH, **device_changes) as ours:
            return ours.gradient(Supervised(), examples)

    expected = gradient()
    calls = install(path, code_of, wrong_kernel=packages._KERNEL_NAMES[path][0])
    code_before = dict(vars(library_code(code_of)))
    # A kernel that failed is not called, and nor is one that was never checked.
    oracle.assert_same_gradient(gradient(model_paths=frozenset({path}), failed=frozenset({path})), expected, 0)
    oracle.assert_same_gradient(gradient(), expected, 0)
    assert not calls and vars(library_code(code_of)) == code_before

    assert gradient(model_paths=frozenset({path}))[0] != expected[0]
    assert calls


@pytest.mark.slow
def test_decoding_avoids_a_kernel_that_was_not_checked(install, tiny_model):
    folder = tiny_model("qwen3_5_text")
    expected = runs.macft_cli("generate", folder, "Hello", "--max-tokens", "4", *runs.machine_words(TORCH)).out
    calls = install(FastPath.FLA_GATED_DELTA, "qwen3_5", wrong_kernel="fused_recurrent_gated_delta_rule")
    assert runs.macft_cli("generate", folder, "Hello", "--max-tokens", "4", *runs.machine_words(TORCH)).out == expected
    assert expected and not calls


def test_only_a_model_that_would_gain_hears_of_a_missing_package(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr("macft.backends.devices.is_importable", lambda _: False)

    def notices(family, device):
        spec = open_model(str(tiny_model(family))).spec
        assert not device.suited_to(spec).model_paths & KERNEL_PACKAGES.keys()
        capsys.readouterr()
        packages.use_checked_kernels(packages.nn.Identity(), spec, device)
        return capsys.readouterr().err

    assert "pip install flash-linear-attention" in notices("qwen3_5_text", CARD)
    assert "pip install mamba-ssm" in notices("nemotron_h", CARD)
    assert not notices("llama", CARD)
    assert not notices("qwen3_5_text", replace(CARD, name="cpu"))


def test_a_card_takes_only_the_paths_of_its_model(monkeypatch):
    monkeypatch.setattr("macft.backends.devices.is_importable", lambda module: module == "fla")

    def paths(model_type):
        return CARD.suited_to(spec_from_config({"model_type": model_type})).model_paths

    assert paths("llama") == set()
    assert paths("qwen3_moe") == {FastPath.GROUPED_EXPERTS}
    assert paths("qwen3_5_moe_text") == {FastPath.GROUPED_EXPERTS, FastPath.FLA_GATED_DELTA}


@needs_cuda
@pytest.mark.parametrize("path", CHECKED_WITH, ids=lambda path: path.name)
def test_the_real_kernels_pass(path):
    if not KERNEL_PACKAGES[path].is_installed():
        pytest.skip(f"{KERNEL_PACKAGES[path].name} is not installed")
    device = choose_device(Machine(backend="torch", device="cuda")).with_model_paths(frozenset({path}))
    assert runner.self_checked(device).uses(path)

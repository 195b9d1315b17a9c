"""What Metal does otherwise than a CPU, on the simulated Mac."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import macft
from macft.backends import autotune
from macft.backends.choice import choose_device
from macft.backends.devices import FastPath
from macft.backends.self_check import runner
from macft.models.spec import read_spec
from macft.models.weights.tensor_files import read_tensors, write_tensors
from macft.recipe import Machine
from macft.recipe_files import load_recipe
from macft.tasks.sft import Supervised
from macft.training.setup import set_up
from tests.installs import macos
from tests.support import oracle, runs, samples
from tests.support.machines import METAL, MLX, TORCH

mx = pytest.importorskip("mlx.core")
HALF = ["bfloat16", "float16"]
USUAL_ERROR = {"bfloat16": 0.04, "float16": 0.005}  # Twice that of the tiny Qwen2 with small scores.
FLOAT32 = METAL | {"dtype": "float32"}


@pytest.fixture(autouse=True)
def _nothing_has_passed_yet(monkeypatch, tmp_path):
    monkeypatch.setenv("MACFT_CACHE", str(tmp_path / "cache"))


def changed_copy(model, change):
    folder = shutil.copytree(model, Path("changed").absolute())
    tensors = read_tensors(folder / "model.safetensors")
    change(tensors)
    write_tensors(folder / "model.safetensors", tensors)
    return folder


def gradient_error(actual, expected):
    """Returns the relative error of one (loss, gradients) pair's gradients against another's."""
    _, actual_grads = actual
    _, expected_grads = expected
    ours = np.concatenate([actual_grads[name].ravel() for name in expected_grads])
    theirs = np.concatenate([grad.ravel() for grad in expected_grads.values()])
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def gradient(folder, machine, **changes):
    source = oracle.random_source(folder)
    for name, values in source.adapter.tensors.items():
        if folder.name == "changed" and name.endswith(("q_proj.lora_B.weight", "k_proj.lora_B.weight")):
            damp_large_features(values)
    with oracle.Harness(source, machine, **changes) as ours:
        return ours.gradient(Supervised(), oracle.random_examples(), loss_scale=16.0)


def damp_large_features(rows):
    """Scales down the rows of the features that have large biases, so that they move a score as much as any other.

    A change in such a feature of a query is multiplied by the key's 300, and the other way round.
    """
    rows.reshape(-1, 64, rows.shape[1])[:, [31, 63]] *= 0.02


def failed_checks(machine):
    outcomes = runner.run_checks(choose_device(Machine(**machine)), compiles=False, cuda_graphs=False, use_cache=False)[
        1
    ]
    return {outcome.name for outcome in outcomes if not outcome.passed}


@pytest.fixture
def large_scores(tiny_model):
    """A Qwen2 whose q·k reaches 90,000, from biases on the feature that rope turns least."""

    def add_biases(tensors):
        for name in tensors:
            if name.endswith(("q_proj.bias", "k_proj.bias")):
                tensors[name].reshape(-1, 64)[:, 31] = 300
                damp_large_features(tensors[name.replace("bias", "weight")])

    rope = {"rope_type": "default", "rope_theta": 1e6}
    return changed_copy(tiny_model("qwen2", use_sliding_window=False, rope_parameters=rope), add_biases)


def without_upcasting(monkeypatch, dtype):
    def sdpa(q, k, v, scale, mask, **_):
        q, k, v = (x.astype(getattr(mx, dtype)) for x in (q, k, v))
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)

    monkeypatch.setattr("macft.backends.mlx.layers.attention.sdpa", sdpa)


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("failed", [(), (FastPath.FUSED_ATTENTION,)], ids=["fused", "plain"])
def test_large_scores_get_float32s_gradient(dtype, failed, large_scores, simulated_mac, monkeypatch):
    expected = gradient(large_scores, TORCH)
    machine = METAL | {"dtype": dtype}
    metal = simulated_mac()
    error = gradient_error(gradient(large_scores, machine, failed=frozenset(failed)), expected)
    print(f"GAP {dtype} {failed}: {error:.4f}")
    assert error < USUAL_ERROR[dtype]
    assert any(call.is_fused and call.has_gradient for call in metal.attention_calls) == (not failed)
    monkeypatch.setattr("macft.backends.mlx.blocks._LARGE_BIAS", np.inf)
    assert gradient_error(gradient(large_scores, machine), expected) > 0.5
    without_upcasting(monkeypatch, dtype)
    assert not gradient_error(gradient(large_scores, machine), expected) < 100


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALF)
def test_large_scores_are_decoded_as_in_a_full_pass(dtype, large_scores, simulated_mac):
    prompt = "Tell me about the sea and its tides."
    expected = macft.load(large_scores, machine=TORCH).generate(prompt, max_tokens=4)
    simulated_mac()
    assert macft.load(large_scores, machine=METAL | {"dtype": dtype}).generate(prompt, max_tokens=4) == expected


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALF)
def test_the_self_check_fails_without_float32(dtype, simulated_mac, monkeypatch):
    simulated_mac()
    assert failed_checks(METAL | {"dtype": dtype}) == set()
    without_upcasting(monkeypatch, dtype)
    assert failed_checks(METAL | {"dtype": dtype}) == {FastPath.FUSED_ATTENTION}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALF)
def test_the_self_check_sees_rounded_scores_on_torch_too(dtype, monkeypatch):
    def rounding(q, k, v, mask, *, is_causal, scale, enable_gqa):
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril() if is_causal else mask
        scores = (q @ k.mT).to(getattr(torch, dtype)).to(q.dtype) * scale
        return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1) @ v

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", rounding)
    assert failed_checks(TORCH | {"dtype": dtype}) == {FastPath.FUSED_ATTENTION}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt_neox", "bert"])
def test_only_the_backward_pass_pays_for_float32(family, tiny_model, simulated_mac, train):
    changes = {"num_attention_heads": 2} if family == "gpt_neox" else {}
    model = tiny_model(family, **changes)
    metal = simulated_mac()
    runner.self_checked(choose_device(Machine(dtype="bfloat16")), compiles=True)
    metal.attention_calls.clear()
    rows = samples.labelled() if family == "bert" else samples.chats()
    train(METAL | {"dtype": "bfloat16"}, model=model, data__train=rows, train__steps=1)
    dtypes = {(call.has_gradient, call.dtype) for call in metal.attention_calls if call.queries > 8}
    assert dtypes == {(False, mx.bfloat16), (True, mx.float32)}


@pytest.mark.parametrize("head_dim", [80, 128, 192, 256])
def test_no_score_matrix_is_built_that_the_plan_does_not_count(head_dim, tiny_model, simulated_mac):
    folder = tiny_model(head_dim=head_dim)
    expected = gradient(folder, TORCH)
    metal = simulated_mac()
    assert gradient_error(gradient(folder, METAL), expected) < USUAL_ERROR["bfloat16"]
    spec = read_spec(folder)
    is_counted = choose_device(Machine()).materializes_scores(spec, spec.blocks[0].attention, 40, 40)
    assert is_counted == (head_dim == 192) == (not metal.attention_calls)
    assert all(call.is_fused for call in metal.attention_calls if call.queries > 8)


@pytest.mark.slow
def test_a_family_on_padded_rows_avoids_the_kernel_that_does_not_load(tiny_model, simulated_mac):
    folder = tiny_model("gemma", head_dim=192)
    expected = gradient(folder, TORCH)
    simulated_mac()
    assert gradient_error(gradient(folder, METAL), expected) < USUAL_ERROR["bfloat16"]


def test_tf32_is_off_for_macft_and_stays_on_for_its_caller(llama, simulated_mac, monkeypatch):
    expected = gradient(llama, TORCH)
    simulated_mac(chip="M5")
    with mx.config.scoped_update(MLX_ENABLE_TF32=1):
        oracle.assert_same_gradient(gradient(llama, FLOAT32), expected)
        assert mx.config.get("MLX_ENABLE_TF32", 0) == 1
    monkeypatch.setattr(mx.config, "get", lambda *_: 1)
    assert gradient_error(gradient(llama, FLOAT32), expected) > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "kernel"),
    [("nemotron_h", {}, "ssm"), ("nemotron_h", {"ssm_state_size": 48}, None), ("qwen3_5_text", {}, "gated_delta")],
)
def test_mlx_lms_kernels_decode_only_what_they_can(family, changes, kernel, tiny_model, simulated_mac):
    folder = tiny_model(family, **changes)
    expected = macft.load(folder, machine=MLX).generate("The sea", max_tokens=12)
    metal = simulated_mac()
    assert macft.load(folder, machine=FLOAT32).generate("The sea", max_tokens=12) == expected
    assert set(metal.kernel_calls) == {kernel} - {None}


def test_a_tight_plan_keeps_a_buffer_cache_for_a_steps_arrays(llama, chats, simulated_mac):
    simulated_mac()
    setup = set_up(load_recipe({"model": llama, "data.train": chats}))
    device = choose_device(Machine())
    tight = setup.plan(replace(device, budget=setup.plan(device).footprint.total // 2))
    assert tight.device.budget - tight.footprint.total < tight.footprint.activations < tight.runtime.cache_bytes


@pytest.mark.slow
def test_only_streamed_weights_bypass_the_file_cache(train, llama, simulated_mac):
    def bypassed():
        return {Path(path) for command, path in macos.fcntl_calls if command == macos.F_NOCACHE}

    simulated_mac()
    train(METAL, train__steps=1)
    assert not bypassed()
    with oracle.Harness(oracle.random_source(llama), METAL, stream=2) as ours:
        ours.gradient(Supervised(), oracle.random_examples())
    assert bypassed() == {(llama / "model.safetensors").resolve()}


@pytest.fixture
def overflowing(llama):
    def enlarge(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"] *= 3e3
        tensors["model.layers.0.mlp.up_proj.weight"] *= 3e3

    return changed_copy(llama, enlarge)


@pytest.mark.slow
def test_float16_that_was_chosen_for_speed_gives_way_to_bfloat16(
    overflowing, train, simulated_mac, monkeypatch, capsys
):
    def stop_after_a_step(record):
        if record["step"] == 2:
            raise KeyboardInterrupt

    simulated_mac()
    monkeypatch.setattr(autotune, "_faster_dtype", lambda _: "float16")
    # It is timed for each dtype, and would change the rounding.
    monkeypatch.setattr(autotune, "_prefix_share_that_repays", lambda _: 0.0)
    settings = {"model": overflowing, "train__steps": 3, "train__save_every": 1}
    expected = train(METAL | {"dtype": "bfloat16"}, **settings)
    with pytest.raises(KeyboardInterrupt):
        train(METAL, stop_after_a_step, output=Path("run"), **settings)
    assert json.loads(Path("run/checkpoints/step-1/progress.json").read_text())["widened"]
    assert runs.adapter_gap(train(METAL, output=Path("run"), **settings), expected) == 0
    stderr = capsys.readouterr().err
    assert stderr.count("computes in bfloat16 from here on") == 2 and "held in float32" not in stderr


@pytest.mark.slow
def test_float16_that_was_asked_for_keeps_its_weights(overflowing, train, simulated_mac, capsys):
    simulated_mac()
    train(METAL | {"dtype": "float16"}, model=overflowing, train__steps=1)
    assert "held in float32" in capsys.readouterr().err

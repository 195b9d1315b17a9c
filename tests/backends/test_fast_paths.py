"""However a step is run, its loss and gradient are those of transformers and PEFT."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from macft.backends.optimizer import OptimizerStep
from macft.backends.process_group import SingleProcess
from macft.backends.torch.kernels import matmul
from macft.data.batching import batches
from macft.tasks.sft import Supervised
from tests.support import oracle
from tests.support.machines import MLX, TORCH, needs_mlx

RUNTIME_SETTINGS = [
    {},
    {"micro_batch_tokens": 1},
    {"micro_batch_tokens": 64},
    {"recompute": 1},
    {"recompute": 2, "loss_chunk": 7, "offload": True},
    {"share": False},
    {"loss_scale": 1024.0},
]


def reference_gradient(folder, source, examples, tmp_path, bits=None):
    reference = oracle.stock_model(folder, oracle.saved(source, tmp_path / "adapter"), bits=bits)
    loss = oracle.stock_loss(reference, examples)
    loss.backward()
    return loss.item(), oracle.stock_gradients(reference)


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_no_setting_changes_the_gradient(bits, llama, machine, tmp_path):
    source = oracle.random_source(llama)
    examples = oracle.random_examples()
    expected = reference_gradient(llama, source, examples, tmp_path, bits)
    with oracle.Harness(source, machine, bits) as ours:
        for runtime in RUNTIME_SETTINGS:
            oracle.assert_same_gradient(ours.gradient(Supervised(), examples, **runtime), expected)


@needs_mlx
@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 8, 4])
def test_compiling_on_a_macs_route_does_not_change_the_gradient(bits, llama, tmp_path, mlx_compiles, as_on_a_mac):
    source = oracle.random_source(llama)
    examples = oracle.random_examples()
    expected = reference_gradient(llama, source, examples, tmp_path, bits)
    with oracle.Harness(source, MLX, bits) as ours:
        for recompute in (0, 1):
            actual = ours.gradient(Supervised(), examples, compile=True, recompute=recompute)
            oracle.assert_same_gradient(actual, expected)


LAYOUTS = {
    "long shared prefix": ((300, 290, 280, 310), 270),
    "unlike lengths": ((600, 20, 30, 25, 300), 0),
    "rows that repeat or contain each other": ((90, 90, 120, 70), 90),
}


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize(
    ("family", "layout", "fused_calls"),
    [
        ("llama", "long shared prefix", 2),  # The prefix, and the rows after it.
        ("llama", "unlike lengths", 3),
        ("mistral", "unlike lengths", 0),  # Its window is shorter than any row.
        ("qwen3", "unlike lengths", 0),  # Metal has no lean backward pass for heads of size 32.
        ("gemma2", "rows that repeat or contain each other", 0),  # It caps its scores.
    ],
)
def test_a_macs_routing_of_attention(family, layout, fused_calls, tiny_model, tmp_path, as_on_a_mac, monkeypatch):
    import mlx.core as mx

    fused = mx.fast.scaled_dot_product_attention
    shapes = set()
    folder = tiny_model(family)

    def watched(q, *args, **kwargs):
        shapes.add(q.shape)
        return fused(q, *args, **kwargs)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", watched)
    source = oracle.random_source(folder)
    examples = oracle.random_examples(*LAYOUTS[layout])
    with oracle.Harness(source, MLX) as ours:
        actual = ours.gradient(Supervised(), examples)
    oracle.assert_same_gradient(actual, reference_gradient(folder, source, examples, tmp_path))
    assert len(shapes) == fused_calls


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(("lengths", "shared"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_of_attention(family, lengths, shared, tiny_model, machine, tmp_path):
    folder = tiny_model(family)
    source = oracle.random_source(folder)
    examples = oracle.random_examples(lengths, shared)
    with oracle.Harness(source, machine) as ours:
        actual = ours.gradient(Supervised(), examples)
    oracle.assert_same_gradient(actual, reference_gradient(folder, source, examples, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("length", [62, 65])
def test_one_row_that_fills_the_flat_list(family, length, tiny_model, machine, tmp_path):
    folder = tiny_model(family)
    source = oracle.random_source(folder)
    examples = oracle.random_examples([length])
    with oracle.Harness(source, machine) as ours:
        actual = ours.gradient(Supervised(), examples)
    oracle.assert_same_gradient(actual, reference_gradient(folder, source, examples, tmp_path))


def test_padding_of_any_width_or_value_changes_nothing(llama, machine, monkeypatch):
    source = oracle.random_source(llama)
    examples = oracle.random_examples()
    with oracle.Harness(source, machine) as ours:
        expected = ours.gradient(Supervised(), examples)
        embed = ours.embeddings
        for module in ("batches", "layouts"):
            monkeypatch.setattr(f"macft.data.batching.{module}.round_up", lambda count, *_: count + 37)
        ours.embeddings = lambda tokens: embed(np.where(tokens == 0, 77, tokens))
        assert batches.round_up(1) == 38
        oracle.assert_same_gradient(ours.gradient(Supervised(), examples), expected, 1e-5)


@pytest.mark.parametrize("lora", [{"layers": 1}, {"layers": [0], "targets": ["v_proj", "down_proj"]}])
def test_some_layers_only(lora, llama, machine, tmp_path):
    source = oracle.random_source(llama, **lora)
    examples = oracle.random_examples()
    expected = reference_gradient(llama, source, examples, tmp_path)
    with oracle.Harness(source, machine) as ours:
        for recompute in (0, 1):
            oracle.assert_same_gradient(ours.gradient(Supervised(), examples, recompute=recompute), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.06), ("float16", 0.01)])
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"])
def test_half_precision_on_float16_weights(compiles, dtype, tolerance, bits, tiny_model, machine, as_on_a_mac, request):
    if compiles and machine["backend"] != "mlx":
        pytest.skip("torch compiles on CUDA, and test_cuda.py has that")
    if compiles:
        request.getfixturevalue("mlx_compiles")
    source = oracle.random_source(tiny_model(dtype="float16"))
    examples = oracle.random_examples()
    with oracle.Harness(source, TORCH, bits) as plain, oracle.Harness(source, machine | {"dtype": dtype}, bits) as ours:
        actual = ours.gradient(Supervised(), examples, loss_scale=256.0, compile=compiles)
        oracle.assert_same_gradient(actual, plain.gradient(Supervised(), examples), tolerance)


def test_a_prefix_shared_by_512_rows_sums_its_gradient_in_float32(tiny_model, machine):
    source = oracle.random_source(tiny_model(hidden_size=64, intermediate_size=64, num_attention_heads=1))
    examples = oracle.random_examples([7] * 512, shared=4)
    # With one target for all rows, their gradients pile up: summed in bfloat16, the result is 10% off.
    examples.tokens[6::7] = 9
    examples.loss_mask[:] = np.arange(7 * 512) % 7 == 6
    with oracle.Harness(source, TORCH) as plain, oracle.Harness(source, machine | {"dtype": "bfloat16"}) as ours:
        oracle.assert_same_gradient(ours.gradient(Supervised(), examples), plain.gradient(Supervised(), examples), 0.05)


@pytest.mark.parametrize("through_onednn", sorted({False, torch.backends.mkldnn.is_available()}))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_processors_route_gives_the_same_product(through_onednn, dtype, monkeypatch):
    monkeypatch.setattr(matmul, "mkl_is_slow", lambda: through_onednn)
    monkeypatch.setattr(matmul, "_is_emulated", lambda kind: kind != torch.float32)
    monkeypatch.setattr(matmul, "_VALUES_UPCAST_AT_ONCE", 1000)
    x, matrix = torch.randn((2, 70, 70), generator=torch.manual_seed(0)).to(dtype)
    for rows, factor in ((x, matrix), (x, matrix.T), (x[:1], matrix[:45])):
        expected = (rows.double() @ factor.double().T).to(dtype)
        torch.testing.assert_close(matmul.multiply(rows, factor), expected, atol=1e-4, rtol=torch.finfo(dtype).eps)


@pytest.mark.slow
def test_dropout_follows_the_step_alone(llama, machine):
    source = oracle.random_source(llama)
    examples = oracle.random_examples()
    with oracle.Harness(source, TORCH, dropout=0.3) as plain, oracle.Harness(source, machine, dropout=0.3) as ours:
        expected = plain.gradient(Supervised(), examples, seed=5, share=False)
        for runtime in RUNTIME_SETTINGS:
            oracle.assert_same_gradient(ours.gradient(Supervised(), examples, seed=5, **runtime), expected)
        assert abs(ours.gradient(Supervised(), examples, seed=6)[0] - expected[0]) > 1e-3


def test_updates_are_torch_adamw(llama, machine):
    source = oracle.random_source(llama)
    examples = oracle.random_examples()
    expected = {name: torch.tensor(value, requires_grad=True) for name, value in source.adapter.tensors.items()}
    optimizer = torch.optim.AdamW(expected.values(), lr=0.01, weight_decay=0.1)
    with oracle.Harness(source, machine) as ours:
        for number in range(1, 5):
            gradient = ours.gradient(Supervised(), examples, offload=number > 2)[1]
            norm = np.sqrt(sum(np.square(value).sum() for value in gradient.values()))
            assert ours.model_runner.gradient_norm(SingleProcess()) == pytest.approx(norm, rel=1e-5)
            for name, value in expected.items():
                value.grad = torch.tensor(gradient[name]) * 0.5
            optimizer.step()
            ours.model_runner.optimizer_step(OptimizerStep(0.01, 0.1, 0.5, number))
        for name, value in ours.model_runner.state_dict("weights").items():
            np.testing.assert_allclose(value, expected[name].detach().numpy(), atol=1e-6)


@pytest.mark.slow
def test_compiled_functions_take_new_indices_and_stay_few(llama, monkeypatch, mlx_compiles):
    monkeypatch.setattr("macft.backends.mlx.compiled.MAX_COMPILED", 6)
    source = oracle.random_source(llama)
    with oracle.Harness(source, MLX) as plain, oracle.Harness(source, MLX) as ours:
        examples = oracle.random_examples()
        expected = plain.gradient(Supervised(), examples)
        oracle.assert_same_gradient(ours.gradient(Supervised(), examples, compile=True, recompute=1), expected)
        monkeypatch.setattr(ours.model_runner, "configure", lambda _: None)
        for seed, lengths in enumerate([(31, 40, 9, 22, 31), (40, 31, 22, 31, 9), (70, 9), (150,), (20, 20)]):
            examples = oracle.random_examples(lengths, seed=seed)
            oracle.assert_same_gradient(ours.gradient(Supervised(), examples), plain.gradient(Supervised(), examples))
        assert len(ours.model_runner._tape_passes.compiled) == 6


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_kernels_for_many_shapes_take_bounded_memory():
    """It starts above 1,000 rows, since just below that torch 2.11 takes 52 MiB once, whatever the caches hold."""
    script = (
        "import torch; from macft.backends import host_memory; from macft.backends.torch.kernels import matmul\n"
        "matmul.mkl_is_slow = lambda: True\n"
        "for rows in range(1001, 2001):\n"
        "    matmul.multiply(torch.ones(rows, 64), torch.ones(96, 64))\n"
        "    if rows % 500 == 0: host_memory.trim(); print(host_memory.resident() >> 20)"
    )
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
    halfway, last = map(int, subprocess.check_output([sys.executable, "-c", script], env=environment).split())
    assert last - halfway < 32

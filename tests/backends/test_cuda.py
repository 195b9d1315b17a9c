"""CUDA's fast paths give what the CPU gives. The kernels' logic is also tested with no GPU."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import macft
from macft.backends.devices import FastPath
from macft.backends.torch import resident
from macft.backends.torch.kernels import flash, quantized_matmul
from macft.data.examples import sparse_labels
from macft.tasks.classify import SingleLabel
from macft.tasks.sft import Supervised
from tests.support import kernels, oracle, runs
from tests.support.machines import TORCH, needs_cuda

CUDA = {"backend": "torch", "device": "cuda", "dtype": "bfloat16"}


@pytest.fixture
def plain_kernels(monkeypatch):
    """Puts plain torch in place of the GPU's kernels, so that the code around them runs on a CPU."""
    monkeypatch.setattr(quantized_matmul, "_kernel", lambda: kernels.unpack)
    monkeypatch.setattr(flash, "_ATEN", kernels)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "dropout"), [("llama", 0), ("phi3", 0.2), ("bert", 0)])
def test_the_code_around_the_kernels(family, dropout, tiny_model, plain_kernels, monkeypatch):
    labels = ["a", "b"] if family == "bert" else None
    source = oracle.random_source(tiny_model(family), labels)
    task = task_for(labels)
    seed = 3 if dropout else None
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    monkeypatch.setattr(
        resident, "_compiled_block", lambda forward: torch.compile(forward, backend=counter, fullgraph=True)
    )
    with oracle.Harness(source, TORCH, 4, dropout) as plain, oracle.Harness(source, TORCH, 4, dropout) as ours:
        ours.batcher = lambda shift, share: replace(plain.batcher(shift), varlen=True)
        for module in torch.nn.ModuleList(ours.model_runner._model.blocks).modules():
            module.uses_kernel = True
        for examples in varied_examples(labels):
            expected = plain.gradient(task, examples, seed=seed)
            for runtime in ({}, {"compile": True}):
                oracle.assert_same_gradient(ours.gradient(task, examples, seed=seed, **runtime), expected)
    assert counter.frame_count == 1, "one compiled block should serve every layer and every size"


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_small_update_counts_for_as_much_with_the_kernel_as_without(device, tiny_model):
    command = [sys.executable, "-m", "tests.support.small_update", tiny_model(dtype="bfloat16"), device]
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    ended = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    gains = json.loads(ended.stdout)
    errors = {path: abs(gain / gains["float32"] - 1) for path, gain in gains.items()}
    for dtype in ("bfloat16", "float16"):
        assert errors[f"{dtype} kernel"] <= errors[f"{dtype} plain"] + 0.05, gains
    assert errors["bfloat16 merged"] > errors["bfloat16 plain"] + 2, gains


def test_attention_never_goes_to_cudnn(llama, monkeypatch):
    attend = torch.nn.functional.scaled_dot_product_attention
    cudnn_was_enabled = []

    def watched(*args, **options):
        cudnn_was_enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    model = macft.load(llama, machine={"backend": "torch"})
    model.generate("Hello", max_tokens=3)
    model.embed(["Hello", "Ahoy there"])
    assert cudnn_was_enabled and not any(cudnn_was_enabled)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def task_for(labels):
    return SingleLabel(labels) if labels else Supervised()


def varied_examples(labels):
    """Yields micro-batches with a short shared prefix, a long one, and none."""
    for lengths, shared in [((31, 9, 40, 22, 31), 6), ((300, 290, 290, 280, 64), 270), ((64, 64, 64, 64, 64), 0)]:
        if labels:
            examples = oracle.random_examples(lengths, shared, pooled=0)
            yield replace(examples, labels=sparse_labels(np.eye(2)[[0, 1, 1, 0, 1]]))
        else:
            yield oracle.random_examples(lengths, shared)


@needs_cuda
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("family", "bits", "dropout"),
    [("llama", 4, 0), ("mistral", None, 0.2), ("phi3", 8, 0.2), ("gemma3_text", 4, 0), ("bert", 4, 0)],
)
def test_flash_attention_compiling_and_graphs(family, bits, dropout, compiles, tiny_model, capsys):
    torch.compiler.reset()
    labels = ["a", "b"] if family == "bert" else None
    source = oracle.random_source(tiny_model(family), labels)
    task = task_for(labels)
    options = {"seed": 3 if dropout else None, "compile": compiles}
    with (
        oracle.Harness(source, TORCH, bits, dropout) as plain,
        oracle.Harness(source, CUDA | {"dtype": "float16"}, bits, dropout) as ours,
    ):
        assert ours.batcher(1).varlen
        for examples in varied_examples(labels):
            expected = plain.gradient(task, examples, seed=options["seed"])
            for runtime in (
                {},
                {"recompute": 2, "offload": True},
                {"cuda_graphs": True, "repeats": 3, "micro_batch_tokens": 320},
            ):
                actual = ours.gradient(task, examples, loss_scale=256.0, **options, **runtime)
                oracle.assert_same_gradient(actual, expected, 0.03)
    assert "does not work" not in capsys.readouterr().err


@needs_cuda
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_the_path_of_a_card_without_flash_attention_or_bfloat16(llama, compiles):
    torch.compiler.reset()
    source = oracle.random_source(llama)
    examples = oracle.random_examples((300, 290, 280), 270)
    with (
        oracle.Harness(source, TORCH, 4) as plain,
        oracle.Harness(source, CUDA | {"dtype": "float16"}, 4, has_flash_attention=False) as ours,
    ):
        actual = ours.gradient(Supervised(), examples, loss_scale=256.0, compile=compiles)
        oracle.assert_same_gradient(actual, plain.gradient(Supervised(), examples), 0.02)


@needs_cuda
def test_a_run_with_graphs_follows_the_cpu(train):
    expected = runs.losses_of(train(TORCH, quantize=4, train__steps=20))
    actual = runs.losses_of(train(CUDA, quantize=4, train__steps=20, report=True))
    np.testing.assert_allclose(actual, expected, rtol=0.01)


@needs_cuda
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
def test_a_step_never_waits_for_the_device(family, tiny_model):
    source = oracle.random_source(tiny_model(family))
    with oracle.Harness(source, CUDA, 4, model_paths=frozenset({FastPath.GROUPED_EXPERTS})) as ours:
        examples = oracle.random_examples()
        batcher = ours.batcher(1)
        ours.gradient(Supervised(), examples)
        arranged = batcher.arrange(examples, range(5))
        objective = Supervised().objective(examples, range(5), range(5), len(arranged.loss_positions))
        batch = batcher.fill(arranged, ours.embeddings, objective)
        torch.cuda.set_sync_debug_mode("error")
        try:
            ours.model_runner.forward_backward(batch, 1.0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert ours.model_runner.loss_totals()["loss"] > 0


@needs_cuda
def test_without_triton_it_falls_back_with_a_notice(train, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "macft.backends.torch.kernels.unpack_kernel", None)
    monkeypatch.setenv("MACFT_CACHE", "empty")
    expected = runs.losses_of(train(TORCH, quantize=4))
    np.testing.assert_allclose(runs.losses_of(train(CUDA, quantize=4)), expected, rtol=0.01)
    assert "slower way is taken: Triton" in capsys.readouterr().err

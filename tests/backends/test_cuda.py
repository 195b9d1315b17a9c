"""CUDA's own fast paths against the plain way on the CPU. The kernel's logic is also tested with no GPU."""

import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from macft.tasks.classifier import Classifier
from macft.tasks.sft import Supervised
from tests.support import oracle, runs
from tests.support.machines import TORCH, needs_cuda

CUDA = {"backend": "torch", "device": "cuda", "dtype": "bfloat16"}
KERNEL_CHECK = """
import sys
import numpy as np
import torch
from macft.backends.torch.arrays import from_host
from macft.backends.torch.unpack_kernel import unpack
from macft.models.quantization import dequantize, quantize

random, device = np.random.default_rng(0), sys.argv[1]
cases = [(70, 192, 4, 64, 0), (130, 320, 4, 32, 4), (64, 128, 8, 64, 24), (9, 256, 8, 128, 1)]
for outputs, inputs, bits, group, rank in cases:
    packed = quantize(random.normal(size=(outputs, inputs)).astype(np.float32), bits, group)
    a, b = (random.normal(size=shape).astype(np.float32) for shape in ((rank, inputs), (outputs, rank)))
    parts = [from_host(part).to(device) for part in (packed.words, packed.scales, packed.biases, a, b)]
    found = unpack(*parts[:3], bits, torch.float32, *parts[3:] if rank else (None, None), 1.5)
    np.testing.assert_allclose(found.cpu().numpy(), dequantize(packed) + 1.5 * b @ a, atol=2e-5)
"""


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_the_unpacking_kernel_matches_numpy(device):
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    ended = subprocess.run(
        [sys.executable, "-c", KERNEL_CHECK, device], env=environment, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr


def test_the_merged_product_has_the_gradients_of_the_separate_one(llama, monkeypatch):
    from macft.backends.torch import products

    def unpack(words, scales, biases, bits, dtype, a, b, scale):
        return products.dequantize(words, scales, biases, bits, dtype) + (0 if a is None else scale * b @ a)

    source, examples = oracle.random_source(llama), oracle.random_examples()
    monkeypatch.setattr(products, "_kernel", lambda: unpack)
    with oracle.Harness(source, TORCH, 4) as ours:
        expected = ours.gradient(Supervised(), examples)
        for module in torch.nn.ModuleList(ours.backend._model.blocks).modules():
            module.uses_kernel = True
        oracle.assert_same_gradient(ours.gradient(Supervised(), examples), expected)


@needs_cuda
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("family", "bits", "dropout"),
    [("llama", 4, 0), ("mistral", None, 0.2), ("phi3", 8, 0.2), ("gemma3_text", 4, 0), ("bert", 4, 0)],
)
def test_flash_attention_compiling_and_graphs(family, bits, dropout, compiles, tiny_model, capsys):
    torch.compiler.reset()
    labels = ["a", "b"] if family == "bert" else None
    source, task = (
        oracle.random_source(tiny_model(family), labels),
        Classifier(labels, True) if labels else Supervised(),
    )
    options = {"seed": 3 if dropout else None, "compile": compiles}
    with (
        oracle.Harness(source, TORCH, bits, dropout) as plain,
        oracle.Harness(source, CUDA | {"dtype": "float16"}, bits, dropout) as ours,
    ):
        assert ours.batcher(1).varlen
        for lengths, shared in [((31, 9, 40, 22, 31), 6), ((300, 290, 290, 280, 64), 270), ((64, 64, 64, 64, 64), 0)]:
            examples = oracle.random_examples(lengths, shared, pooled=0 if labels else None)
            examples = replace(examples, labels=np.eye(2, dtype=bool)[[0, 1, 1, 0, 1]] if labels else None)
            expected = plain.gradient(task, examples, seed=options["seed"])
            for execution in (
                {},
                {"recompute": 2, "offload": True},
                {"graphs": True, "repeats": 3, "micro_batch_tokens": 320},
            ):
                oracle.assert_same_gradient(
                    ours.gradient(task, examples, loss_scale=256.0, **options, **execution), expected, 0.03
                )
    assert "does not work" not in capsys.readouterr().err


@needs_cuda
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_the_path_of_a_card_without_flash_attention_or_bfloat16(llama, compiles):
    torch.compiler.reset()
    source, examples = oracle.random_source(llama), oracle.random_examples((300, 290, 280), 270)
    with (
        oracle.Harness(source, TORCH, 4) as plain,
        oracle.Harness(source, CUDA | {"dtype": "float16"}, 4, has_flash_attention=False) as ours,
    ):
        found = ours.gradient(Supervised(), examples, loss_scale=256.0, compile=compiles)
        oracle.assert_same_gradient(found, plain.gradient(Supervised(), examples), 0.02)


@needs_cuda
def test_a_run_with_graphs_follows_the_cpu(train):
    expected = runs.losses_of(train(TORCH, quantize=4, train__steps=20))
    np.testing.assert_allclose(
        runs.losses_of(train(CUDA, quantize=4, train__steps=20, report=True)), expected, rtol=0.01
    )


@needs_cuda
def test_a_step_never_waits_for_the_device(llama):
    with oracle.Harness(oracle.random_source(llama), CUDA, 4) as ours:
        examples, batcher = oracle.random_examples(), ours.batcher(1)
        ours.gradient(Supervised(), examples)
        arranged = batcher.arrange(examples, range(5))
        batch = batcher.fill(
            arranged, ours.embeddings, Supervised().objective(examples, range(5), range(5), len(arranged.picked))
        )
        torch.cuda.set_sync_debug_mode("error")
        try:
            ours.backend.accumulate(batch, 1.0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert ours.backend.wait()[0] > 0


@needs_cuda
def test_without_triton_it_falls_back_with_a_notice(llama, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "macft.backends.torch.unpack_kernel", None)
    source, examples = oracle.random_source(llama), oracle.random_examples()
    with oracle.Harness(source, TORCH, 4) as plain, oracle.Harness(source, CUDA, 4) as ours:
        oracle.assert_same_gradient(
            ours.gradient(Supervised(), examples, compile=True), plain.gradient(Supervised(), examples), 0.06
        )
    assert "Triton does not work here" in capsys.readouterr().err

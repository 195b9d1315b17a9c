"""torch's tiled attention gives what its unfused attention gives."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from macft.backends.torch.kernels import matmul, tiled_attention
from macft.backends.torch.layers.attention import AttentionSettings, attend_rows
from macft.tasks.sft import Supervised
from tests.support import oracle
from tests.support.machines import TORCH


def is_tiled(output):
    return type(output.grad_fn).__name__ == "TiledAttentionBackward"


def random_qkv(rows, num_key_value_heads, group, queries, keys):
    query_shape = (rows, queries, num_key_value_heads * group, 8)
    key_shape = (rows, keys, num_key_value_heads, 8)
    shapes = [query_shape, key_shape, key_shape]
    return [torch.randn(shape).transpose(1, 2).requires_grad_() for shape in shapes]


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(matmul, "mkl_is_slow", torch.backends.mkldnn.is_available)
    monkeypatch.setattr("macft.backends.torch.layers.attention.tiling_is_faster", lambda *_: True)
    monkeypatch.setattr(tiled_attention, "_QUERIES_IN_A_TILE", 12)


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_and_window(seed, small_tiles):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    queries = int(rng.integers(1, 40))
    qkv = random_qkv(*rng.integers(1, 4, 3).tolist(), queries, queries + int(rng.integers(20)) * (seed % 2))
    settings = AttentionSettings(int(rng.integers(1, 30)) if seed % 3 else None, None, causal=True)
    tiled, plain = (attend_rows(*qkv, None, replace(settings, fused=on), 0.4, None) for on in (True, False))
    grad = torch.randn_like(plain)
    assert is_tiled(tiled) and not is_tiled(plain)
    torch.testing.assert_close(tiled, plain)
    torch.testing.assert_close(torch.autograd.grad(tiled, qkv, grad), torch.autograd.grad(plain, qkv, grad))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
def test_a_models_gradient(family, tiny_model, request):
    examples = oracle.random_examples()
    with oracle.Harness(oracle.random_source(tiny_model(family)), TORCH) as ours:
        expected = ours.gradient(Supervised(), examples)
        request.getfixturevalue("small_tiles")
        for recompute in (0, 2):
            oracle.assert_same_gradient(ours.gradient(Supervised(), examples, recompute=recompute), expected)


@pytest.mark.parametrize(
    ("is_slow", "length", "window", "expected"),
    [(True, 512, None, True), (True, 500, None, False), (False, 512, 300, False), (False, 512, 256, True)],
)
def test_only_long_rows_take_them(is_slow, length, window, expected, monkeypatch):
    monkeypatch.setattr(matmul, "mkl_is_slow", lambda: is_slow)
    monkeypatch.setattr(tiled_attention, "multiply", torch.nn.functional.linear)
    output = attend_rows(*random_qkv(1, 1, 2, length, length), None, AttentionSettings(window, None, True), 1.0, None)
    assert is_tiled(output) == expected

"""The host's quantizer, and the cache of quantized blocks."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from macft.backends.torch.arrays import from_host
from macft.backends.torch.kernels import quantized_matmul
from macft.models.base import open_model
from macft.models.weights import quantized_cache
from macft.models.weights import store as weights
from macft.models.weights.quantization import BITS, dequantize, quantize
from macft.models.weights.tensor_files import FLOATS
from tests.support import runs
from tests.support.damage import zero_half
from tests.support.machines import needs_mlx


def awkward_matrix(seed, dtype):
    random = np.random.default_rng(seed)
    matrix = random.normal(0, 10.0 ** random.integers(-4, 2), (random.integers(8, 40), 128 * random.integers(1, 4)))
    matrix[0] = 0
    matrix[1] = 0.37
    matrix[2] = abs(matrix[2])
    matrix[3] = -abs(matrix[3])
    matrix[4] = np.resize([-1, 0.5, 1], matrix.shape[1])
    matrix[5, ::64] = 300
    return matrix.astype(FLOATS[dtype])


@needs_mlx
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bits", BITS)
def test_the_quantizer_equals_mlxs_bit_for_bit(dtype, bits):
    import mlx.core as mx

    from macft.backends.mlx.arrays import upload

    for seed in range(12):
        matrix = awkward_matrix(seed, dtype)
        group = [32, 64, 128][seed % 3]
        ours = quantize(matrix, bits, group)
        theirs = mx.quantize(upload(matrix), group, bits, stream=mx.cpu)
        for actual, expected in zip((ours.words, ours.scales, ours.biases), theirs):
            assert mx.array_equal(upload(actual), expected)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("seed", range(5))
def test_unpacking_is_within_a_step_and_the_same_in_torch(bits, seed):
    matrix = awkward_matrix(seed, "float32")
    packed = quantize(matrix, bits)
    dense = dequantize(packed)
    assert (abs(dense - matrix) <= np.repeat(abs(packed.scales), 64, axis=1) * 1.001 + 1e-6).all()
    parts = (from_host(part) for part in (packed.words, packed.scales, packed.biases))
    frozen = quantized_matmul.FrozenMatrix(*parts, None, bits, "affine", torch.float32, False)
    np.testing.assert_allclose(quantized_matmul.dequantize(frozen), dense, rtol=1e-5, atol=1e-4)


def test_the_cache_quantizes_once_and_survives_kills_damage_and_a_second_run(llama, monkeypatch):
    calls = []
    monkeypatch.setattr(quantized_cache, "FROM_PARAMETERS", 0)
    monkeypatch.setattr(weights, "quantize", lambda *args: calls.append(1) or quantize(*args))

    def load(_=None):
        model = open_model(str(llama)).weights(4)
        return np.concatenate([dict(model.block(index))["mlp.up_proj.weight"].words for index in range(2)])

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(load, range(2))
    assert (first == second).all() and (load() == first).all() and len(calls) == 14

    (entry,) = quantized_cache.root().iterdir()
    os.truncate(entry / "block-000.safetensors", 500)
    (entry / "block-001.safetensors").rename(entry / ".partial-1-block-001.safetensors")
    assert (load() == first).all() and len(calls) == 28 and not list(entry.glob(".partial-*"))

    zero_half(entry / "block-000.safetensors")
    assert (load() == first).all() and len(calls) == 35


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_cache_that_cannot_be_written_is_read_or_done_without(is_filled, llama, monkeypatch, capsys):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(quantized_cache, "FROM_PARAMETERS", 0)
    expected = quantize(dict(open_model(str(llama)).weights().block(1))["mlp.up_proj.weight"], 4).words
    if is_filled:
        dict(open_model(str(llama)).weights(4).block(1))
        monkeypatch.setattr(weights, "quantize", None)
    monkeypatch.setattr("filelock.FileLock.acquire", read_only)
    assert (dict(open_model(str(llama)).weights(4).block(1))["mlp.up_proj.weight"].words == expected).all()
    assert ("Read-only file system" in capsys.readouterr().err) != is_filled


@pytest.mark.slow
def test_a_run_needs_no_cache(train, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MACFT_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(quantized_cache, "FROM_PARAMETERS", 0)
    assert len(runs.steps_of(train(quantize=4))) == 6

"""For every family, a step is the same wherever its blocks are, and however its large matrices are sliced."""

from dataclasses import replace

import numpy as np
import pytest

from macft.data.examples import sparse_labels
from macft.planning.pipeline_stages import why_not_pipeline
from macft.tasks.classify import SingleLabel
from macft.tasks.sft import Supervised
from tests.support import oracle, tiny
from tests.support.families import EVERY, with_experts
from tests.support.machines import MLX, TORCH, backend_module, needs_cuda, needs_mlx
from tests.support.staged_models import MICRO_BATCH_TOKENS, staged_gradient


def resident_gradient(source, machine, task, examples, bits=None, **runtime):
    with oracle.Harness(source, machine, bits) as ours:
        return ours.gradient(task, examples, micro_batch_tokens=MICRO_BATCH_TOKENS, **runtime)


def assert_identical(actual, expected, machine):
    oracle.assert_same_gradient(actual, expected, 0 if machine["device"] == "cpu" else 1e-4)


@pytest.mark.slow_except("nemotron_h")
@pytest.mark.parametrize("family", EVERY)
def test_a_decoder_streamed_and_split(family, tiny_model, machine, sliced_head):
    source = with_experts(tiny_model(family))
    task = Supervised()
    examples = oracle.random_examples()
    spec = source.model.spec
    expected = resident_gradient(source, machine, task, examples, 4, recompute=1)
    num_layers = spec.num_hidden_layers
    streamed = staged_gradient(source, machine, task, examples, [{"stream": num_layers}], 4, recompute=1)
    assert_identical(streamed, expected, machine)
    if not why_not_pipeline(spec, 2):
        stages = [{"layers": range(1)}, {"layers": range(1, num_layers), "stream": 1}]
        oracle.assert_same_gradient(staged_gradient(source, machine, task, examples, stages, 4), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*tiny.ENCODERS, "gpt2"])
def test_a_classifier_streamed_and_split(family, tiny_model, machine):
    source = oracle.random_source(tiny_model(family), ["a", "b"])
    task = SingleLabel(["a", "b"])
    truth = sparse_labels(np.eye(2, dtype=bool)[[0, 1, 1, 0, 1]])
    examples = replace(oracle.random_examples(pooled=0 if family in tiny.ENCODERS else -1), labels=truth)
    stages = range(1), range(1, source.model.spec.num_hidden_layers)
    actual = staged_gradient(source, machine, task, examples, [{"layers": layers, "stream": 1} for layers in stages])
    expected = resident_gradient(source, machine, task, examples)
    assert actual[0] == pytest.approx(expected[0], rel=1e-6) and actual[1].keys() == expected[1].keys()
    for name, value in expected[1].items():
        np.testing.assert_allclose(actual[1][name], value, rtol=1e-4, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["olmo2", "granitemoe", "mamba"])
def test_a_checked_family_streams(family, tiny_model, machine):
    case = oracle.random_source(tiny_model(family)), machine, Supervised(), oracle.random_examples()
    oracle.assert_same_gradient(staged_gradient(*case, [{"stream": 9}], recompute=1), resident_gradient(*case), 1e-5)


@pytest.mark.slow
def test_a_rank_below_the_lowest_adapted_block_takes_no_gradient(tiny_model, machine):
    source = oracle.random_source(tiny_model(num_hidden_layers=6), layers=3)
    case = (source, machine, Supervised(), oracle.random_examples())
    stages = [range(n, n + 2) for n in (0, 2, 4)]
    assert_identical(staged_gradient(*case, [{"layers": r} for r in stages]), resident_gradient(*case), machine)


def error_of(actual, exact):
    """Returns the relative error of the loss and the gradient together."""
    return np.linalg.norm(as_vector(*actual) - as_vector(*exact)) / np.linalg.norm(as_vector(*exact))


def as_vector(loss, grads):
    return np.hstack([loss, *(grads[name].ravel() for name in sorted(grads))])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi", "granite"], ids=["plain", "cap", "bias", "scale"])
def test_a_head_in_slices_is_as_exact_as_a_whole_one(family, dtype, tiny_model, machine, request):
    source = oracle.random_source(tiny_model(family))
    work = (Supervised(), oracle.random_examples())
    exact, unsliced = (resident_gradient(source, machine | {"dtype": kind}, *work) for kind in ("float32", dtype))
    request.getfixturevalue("sliced_head")
    sliced = staged_gradient(source, machine | {"dtype": dtype}, *work, [{"stream": 1}], loss_chunk=16)
    assert error_of(sliced, exact) <= 1.3 * error_of(unsliced, exact) + 2e-6


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_matrix_that_is_unpacked_in_slices_is_too(dtype, llama, machine, monkeypatch):
    source = oracle.random_source(llama)
    work = (Supervised(), oracle.random_examples(), 4)
    exact, unsliced = (resident_gradient(source, machine | {"dtype": kind}, *work) for kind in ("float32", dtype))
    monkeypatch.setattr(backend_module(machine["backend"], "kernels.quantized_matmul"), "DEQUANTIZED_AT_ONCE", 128 * 25)
    sliced = resident_gradient(source, machine | {"dtype": dtype}, *work)
    assert error_of(sliced, unsliced) > 0
    assert error_of(sliced, exact) <= 1.3 * error_of(unsliced, exact) + 2e-6


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def test_compiled_blocks_take_streamed_weights_by_a_macs_route(family, tiny_model, sliced_head, request):
    changes = {"num_hidden_layers": 6} if family == "llama" else {}
    source = oracle.random_source(tiny_model(family, **changes))
    case = source, MLX, Supervised(), oracle.random_examples()
    expected = resident_gradient(*case, 4)
    request.getfixturevalue("as_on_a_mac")
    request.getfixturevalue("mlx_compiles")
    oracle.assert_same_gradient(staged_gradient(*case, [{"stream": 4}], 4, compile=True, recompute=3), expected)


@pytest.mark.slow
@pytest.mark.parametrize("keeps", [False, True], ids=["from disk", "from host memory"])
def test_a_device_with_memory_of_its_own_is_sent_each_block(keeps, tiny_model, sliced_head, monkeypatch):
    from macft.backends.streaming.stream import WeightStream
    from macft.backends.torch.buffers import Buffer

    case = oracle.random_source(tiny_model(num_hidden_layers=6)), TORCH, Supervised(), oracle.random_examples()
    expected = resident_gradient(*case, 4)
    keep = (lambda size: np.empty(size, np.uint8)) if keeps else None
    monkeypatch.setattr(
        "macft.backends.torch.model.open_stream",
        lambda load_spec: WeightStream(load_spec, lambda size: Buffer(size, "cpu", has_staging=True), keep),
    )
    assert_identical(staged_gradient(*case, [{"stream": 5}], 4), expected, TORCH)


@needs_cuda
@pytest.mark.parametrize("share", [0, 0.7], ids=["from disk", "from pinned memory"])
def test_cuda_copies_beside_its_work(share, tiny_model, sliced_head, monkeypatch):
    monkeypatch.setattr("macft.backends.torch.buffers._SHARE_OF_HOST_TO_PIN", share)
    machine = {"backend": "torch", "device": "cuda", "dtype": "float32"}
    case = oracle.random_source(tiny_model(num_hidden_layers=6)), machine, Supervised(), oracle.random_examples()
    oracle.assert_same_gradient(staged_gradient(*case, [{"stream": 5}], 4), resident_gradient(*case, 4))

"""Gated delta and state-space layers in chunks give what mlx-lm's own functions give."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from macft.backends.choice import choose_device
from macft.backends.devices import FastPath
from macft.backends.self_check import runner
from macft.recipe import Machine
from tests.support.machines import MLX

mx = pytest.importorskip("mlx.core")
from mlx_lm.models import gated_delta, ssm  # noqa: E402

from macft.backends.mlx.layers import recurrence  # noqa: E402


def normal(random, *shape):
    return mx.array(random.normal(size=shape).astype(np.float32))


def delta_inputs(seed, length, repeats_keys=False):
    """Returns q, k, v, the two gates, A_log, dt_bias and the state."""
    random = np.random.default_rng(seed)
    q = normal(random, 2, length, 2, 16)
    k = normal(random, 2, 1 if repeats_keys else length, 2, 16)
    q, k = (mx.broadcast_to(x / mx.linalg.norm(x, axis=-1, keepdims=True), q.shape) for x in (q, k))
    # With one key, full writes and no decay, a power series for the chunk's inverse has terms of 1e17.
    shift = 12 if repeats_keys else 0
    gates = normal(random, 2, length, 4) - 2 - shift, normal(random, 2, length, 4) + shift
    return [
        q,
        k,
        normal(random, 2, length, 4, 8),
        *gates,
        normal(random, 4),
        normal(random, 4),
        normal(random, 2, 4, 8, 16),
    ]


def assert_same_with_gradients(ours, theirs, inputs):
    grads = [normal(np.random.default_rng(9), *output.shape) for output in theirs(*inputs)]
    our_results = chain(*mx.vjp(ours, inputs, grads))
    their_results = chain(*mx.vjp(theirs, inputs, grads))
    for actual, expected in zip(our_results, their_results, strict=True):
        assert mx.linalg.norm(actual - expected) <= 1e-4 * max(mx.linalg.norm(expected), 1)


@pytest.mark.parametrize(("length", "repeats_keys"), [(2, False), (23, False), (64, False), (150, False), (130, True)])
def test_the_delta_rule_in_chunks(length, repeats_keys):
    device = choose_device(Machine(**MLX))
    assert_same_with_gradients(
        lambda *inputs: recurrence.gated_delta_update(device, *inputs),
        lambda *inputs: gated_delta.gated_delta_update(*inputs, use_kernel=False),
        delta_inputs(length, length, repeats_keys),
    )


@pytest.mark.parametrize("length", [2, 64, 150])
def test_a_state_space_layer_in_chunks(length):
    random = np.random.default_rng(length)
    shapes = [
        (2, length, 4, 8),
        (4,),
        (2, length, 2, 16),
        (2, length, 2, 16),
        (4,),
        (2, length, 4),
        (4,),
        (2, 4, 8, 16),
    ]
    assert_same_with_gradients(recurrence.ssm_update, ssm.ssm_update, [normal(random, *shape) / 2 for shape in shapes])


def test_memory_grows_in_proportion_to_the_length():
    def peak(length):
        inputs = delta_inputs(0, length)[:7]
        mx.eval(inputs)
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        mx.eval(mx.grad(lambda *inputs: recurrence.gated_delta_update(device, *inputs)[0].sum(), range(5))(*inputs))
        return mx.get_peak_memory() - before

    device = choose_device(Machine(**MLX))
    assert peak(2048) < 6 * peak(512)  # With the square of the length, it would be 16.


def test_a_wrong_fused_call_is_found_and_not_used(monkeypatch):
    fused = mx.fast.gated_delta_update
    monkeypatch.setattr(mx.fast, "gated_delta_update", lambda q, k, *rest: fused(q, mx.stop_gradient(k), *rest))
    device = runner.run_checks(choose_device(Machine(**MLX)), compiles=False, cuda_graphs=False, use_cache=False)[0]
    assert device.failed == {FastPath.FUSED_GATED_DELTA}
    assert not replace(device, name="gpu").uses(FastPath.FUSED_GATED_DELTA)

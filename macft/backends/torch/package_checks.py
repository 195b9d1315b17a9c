"""The self-checks of other packages' kernels, against transformers' reference implementations on the CPU in float32.

Each calls its kernels as transformers' models do: for training, for a prompt that continues a state, and for one token.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from macft.backends.backend import PairedCheck
from macft.backends.devices import Device, FastPath
from macft.backends.self_check.cases import Arrays, RandomInputs
from macft.backends.torch.arrays import from_host, to_host
from macft.backends.torch.device import on_device
from macft.backends.torch.kernels.packages import as_dispatcher

_ROWS = 2
_LENGTH = 150  # More than a chunk, and not a multiple of one.
_HEADS = 2
_DELTA_HEAD_DIM = 128
_MAMBA_CHANNELS = 64
_MAMBA_STATE_SIZE = 16
_MAMBA2_STATE_SIZE = 128
_MAMBA2_CHUNK = 128
_CONV_WIDTH = 4


class _Trial:
    """One side of a check. Both sides draw the same inputs, and collect their results in the same order."""

    def __init__(self, family: str, device: Device, exact_in: str, uses_kernels: bool) -> None:
        library_code = import_module(f"transformers.models.{family}.modeling_{family}")
        dispatchers = filter(None, map(as_dispatcher, vars(library_code).values()))
        self._dispatchers = {dispatcher.kernel_name: dispatcher for dispatcher in dispatchers}
        self._device = device
        self._inputs = RandomInputs(exact_in)
        self._uses_kernels = uses_kernels
        self.results: Arrays = []

    def function(self, kernel_name: str) -> Callable:
        dispatcher = self._dispatchers[kernel_name]
        if not self._uses_kernels:
            return dispatcher.reference
        if not dispatcher.has_kernel:
            raise ImportError(f"transformers could not import {kernel_name}")
        return dispatcher.call

    def activation(self, *shape: int) -> Tensor:
        """Returns normal values in the activations' dtype."""
        return self.float32(*shape).to(getattr(torch, self._device.activation_dtype))

    def float32(self, *shape: int) -> Tensor:
        return from_host(self._inputs.normal(*shape)).to(self._device.name)

    def keep(self, *tensors: Tensor) -> None:
        """Adds copies to the results, as one row each."""
        for tensor in tensors:
            copy = np.array(to_host(tensor))
            self.results.append(copy.reshape(1, -1))

    def differentiate(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        """Keeps the function's output, and its gradient w.r.t. each input."""
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        with torch.enable_grad():
            output = function(*leaves)
        grad_output = self.float32(*output.shape).to(output.dtype)
        grads = torch.autograd.grad(output, leaves, grad_output)
        self.keep(output, *grads)


def _delta_rule(chunked_name: str, recurrent_name: str, decay_shape: tuple[int, ...], trial: _Trial) -> None:
    """`decay_shape` is that of a head's decay: a single number, or in KDA one for each of the key's features."""
    head_shape = (_ROWS, _LENGTH, _HEADS)
    q = trial.activation(*head_shape, _DELTA_HEAD_DIM)
    k = trial.activation(*q.shape)
    v = trial.activation(*q.shape)
    log_decay = trial.float32(*head_shape, *decay_shape).abs() / -16
    beta = trial.activation(*head_shape).abs().clamp(max=1)
    state = trial.float32(_ROWS, _HEADS, _DELTA_HEAD_DIM, _DELTA_HEAD_DIM)

    def run(name: str, state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, log_decay, beta = inputs
        return trial.function(name)(
            q,
            k,
            v,
            g=log_decay,
            beta=beta,
            initial_state=state,
            output_final_state=state is not None,
            use_qk_l2norm_in_kernel=True,
        )

    def run_for_training(*inputs: Tensor) -> Tensor:
        output, _ = run(chunked_name, None, *inputs)
        return output

    inputs = (q, k, v, log_decay, beta)
    trial.differentiate(run_for_training, inputs)
    trial.keep(*run(chunked_name, state, *inputs))
    first_token = [tensor[:, :1] for tensor in inputs]
    trial.keep(*run(recurrent_name, state, *first_token))


def _mamba_scan(trial: _Trial) -> None:
    """`a`, `b`, `c` and `d` are the state-space model's A, B, C and D."""
    x = trial.activation(_ROWS, _MAMBA_CHANNELS, _LENGTH)
    time_step = trial.activation(*x.shape)
    gate = trial.activation(*x.shape)
    b = trial.activation(_ROWS, _MAMBA_STATE_SIZE, _LENGTH)
    c = trial.activation(*b.shape)
    a = -trial.float32(_MAMBA_CHANNELS, _MAMBA_STATE_SIZE).abs()
    d = trial.float32(_MAMBA_CHANNELS)
    bias = trial.float32(_MAMBA_CHANNELS) - 2
    scan = partial(trial.function("selective_scan_fn"), D=d, delta_bias=bias, delta_softplus=True)

    trial.differentiate(lambda gate, *leaves: scan(*leaves, z=gate), (gate, x, time_step, a, b, c))
    trial.keep(*scan(x, time_step, a, b, c, z=gate, return_last_state=True))

    state = trial.float32(_ROWS, _MAMBA_CHANNELS, _MAMBA_STATE_SIZE)
    x, time_step, gate, b, c = (tensor[..., 0] for tensor in (x, time_step, gate, b, c))
    update = trial.function("selective_state_update")
    output = update(state, x, time_step, a, b, c, d, z=gate, dt_bias=bias, dt_softplus=True)
    trial.keep(output, state)  # The state is updated in place.


def _mamba2_scan(trial: _Trial) -> None:
    x = trial.activation(_ROWS, _LENGTH, _HEADS, _MAMBA_CHANNELS)
    time_step = trial.activation(_ROWS, _LENGTH, _HEADS)
    b = trial.activation(_ROWS, _LENGTH, 1, _MAMBA2_STATE_SIZE)
    c = trial.activation(*b.shape)
    a = -trial.float32(_HEADS).abs()
    d = trial.float32(_HEADS)
    bias = trial.float32(_HEADS) - 2
    state = trial.float32(_ROWS, _HEADS, _MAMBA_CHANNELS, _MAMBA2_STATE_SIZE)
    scan = trial.function("mamba_chunk_scan_combined")
    scan = partial(scan, chunk_size=_MAMBA2_CHUNK, D=d, dt_bias=bias, dt_softplus=True)

    trial.differentiate(scan, (x, time_step, a, b, c))
    trial.keep(*scan(x, time_step, a, b, c, initial_states=state, return_final_states=True))

    # For one token, each head's numbers are given once for each of its channels.
    x, time_step, b, c = (tensor[:, 0] for tensor in (x, time_step, b, c))
    time_step = _for_each_channel(time_step)
    d = _for_each_channel(d)
    bias = _for_each_channel(bias)
    a = a[:, None, None].expand(state.shape[1:])
    update = trial.function("selective_state_update")
    output = update(state, x, time_step, a, b, c, d, dt_bias=bias, dt_softplus=True)
    trial.keep(output, state)


def _for_each_channel(by_head: Tensor) -> Tensor:
    """Maps (..., heads) to (..., heads, channels), with no copy."""
    return by_head[..., None].expand(*by_head.shape, _MAMBA_CHANNELS)


def _convolution(trial: _Trial) -> None:
    x = trial.activation(_ROWS, _LENGTH, _MAMBA_CHANNELS).mT  # The channels lie together, as a projection leaves them.
    weight = trial.activation(_MAMBA_CHANNELS, _CONV_WIDTH)
    bias = trial.activation(_MAMBA_CHANNELS)
    state = trial.activation(_ROWS, _MAMBA_CHANNELS, _CONV_WIDTH)
    convolve = partial(trial.function("causal_conv1d_fn"), activation="silu")
    trial.differentiate(convolve, (x, weight, bias))

    update = trial.function("causal_conv1d_update")
    output = update(x[..., :1], state, weight, bias, activation="silu")
    trial.keep(output, state)


def _on_both_sides(
    family: str, run: Callable[[_Trial], None], device: Device, inputs: RandomInputs
) -> tuple[Arrays, Arrays]:
    """Runs a trial with the functions in this family's code, with the kernels and then with their references."""

    def results(side: Device, uses_kernels: bool) -> Arrays:
        trial = _Trial(family, side, inputs.dtype, uses_kernels)
        with on_device(torch.device(side.name)):
            run(trial)
        return trial.results

    return results(device, uses_kernels=True), results(device.plain_cpu(), uses_kernels=False)


_gated_delta_rule = partial(_delta_rule, "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule", ())
_kda = partial(_delta_rule, "chunk_kda", "fused_recurrent_kda", (_DELTA_HEAD_DIM,))

PACKAGE_CHECKS: dict[FastPath, PairedCheck] = {
    FastPath.FLA_GATED_DELTA: partial(_on_both_sides, "qwen3_5", _gated_delta_rule),
    FastPath.FLA_KDA: partial(_on_both_sides, "kimi_linear", _kda),
    FastPath.MAMBA_SCAN: partial(_on_both_sides, "mamba", _mamba_scan),
    FastPath.MAMBA2_SCAN: partial(_on_both_sides, "mamba2", _mamba2_scan),
    FastPath.CAUSAL_CONV1D: partial(_on_both_sides, "qwen3_5", _convolution),
}

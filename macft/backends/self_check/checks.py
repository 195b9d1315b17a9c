"""The list of checks that a device takes, and how close each must come to its reference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from macft.backends.backend import PairedCheck
from macft.backends.devices import FLASH_MAX_HEAD_DIM, KERNEL_PACKAGES, Device, FastPath
from macft.backends.optimizer import OptimizerStep, ParameterLayout
from macft.backends.registry import backend_of
from macft.backends.runtime_config import RuntimeConfig
from macft.backends.self_check import cases
from macft.backends.self_check.cases import OPERATION_TOLERANCES, Arrays, RandomInputs, relative_error
from macft.backends.self_check.decoding import decoded_hidden_states
from macft.backends.self_check.small_model import loss_and_gradients, small_adapter, small_spec

# These are chosen as `OPERATION_TOLERANCES` are.
_STEP_TOLERANCES = {"float32": 1e-4, "float16": 0.015, "bfloat16": 0.1}
_OPTIMIZER_TOLERANCE = 5e-5


@dataclass(frozen=True)
class Check:
    name: str
    """A `FastPath`, or the name of a plain implementation, which has no fallback."""
    measure: Callable[[Device], float]
    """Runs the check, and returns its relative error."""
    tolerance: float
    fallback_for: FastPath | None = None
    """For a plain implementation that is needed only where this fast path is not used."""


def checks_for(device: Device, *, compiles: bool, cuda_graphs: bool, streams: bool) -> Iterator[Check]:
    """Single operations come first, so that a whole step is then tried with only the fast paths that passed."""
    yield from _operation_checks(device)
    yield from _decoding_checks(device)
    yield from _step_checks(device, compiles=compiles, cuda_graphs=cuda_graphs, streams=streams)


def _operation_checks(device: Device) -> Iterator[Check]:
    backend = backend_of(device)
    tolerance = OPERATION_TOLERANCES[device.dtype]

    fast_matmul = backend.quantized_matmul
    if fast_matmul in backend.always_checked or device.uses(fast_matmul):
        yield Check(fast_matmul, partial(_matmul_error, fast=True), tolerance)
    # A device that dequantizes for large micro-batches needs the plain matmul even where the fast one works.
    fallback_for = None if device.unpacks_from else fast_matmul
    yield Check("plain quantized matmul with LoRA", partial(_matmul_error, fast=False), tolerance, fallback_for)

    if device.uses(FastPath.FLASH_ATTENTION):
        yield Check(FastPath.FLASH_ATTENTION, _flash_attention_error, tolerance)
    yield Check(FastPath.FUSED_ATTENTION, partial(_attention_error, with_cap=False), tolerance)
    yield Check("plain attention", _plain_attention_error, tolerance)
    for path, paired_check in backend.paired_checks().items():
        yield Check(path, partial(_paired_error, paired_check), tolerance)
    for path, model_check in backend.model_checks(device).items():
        # Another package's kernel is a chain of products, whose rounding adds up as a step's does.
        model_tolerance = _STEP_TOLERANCES[device.dtype] if path in KERNEL_PACKAGES else tolerance
        yield Check(path, partial(_paired_error, model_check), model_tolerance)
    if device.uses(FastPath.TRITON_LOSS):
        yield Check(FastPath.TRITON_LOSS, _loss_error, tolerance)
    yield Check("loss", _plain_loss_error, tolerance)
    yield Check(FastPath.FUSED_OPTIMIZER, _optimizer_error, _OPTIMIZER_TOLERANCE)
    yield Check("plain optimizer", _plain_optimizer_error, _OPTIMIZER_TOLERANCE, FastPath.FUSED_OPTIMIZER)


def _decoding_checks(device: Device) -> Iterator[Check]:
    """Compares a small model's decoding steps with those that the same device computes plainly."""
    if not backend_of(device).has_decoding_step:
        return

    def decoding_error(checked_device: Device) -> float:
        expected = decoded_hidden_states(checked_device.without(FastPath.DECODING_STEP))
        return relative_error(decoded_hidden_states(checked_device), expected)

    def uncompiled_error(checked_device: Device) -> float:
        return decoding_error(checked_device.without(FastPath.COMPILED_DECODING))

    tolerance = _STEP_TOLERANCES[device.dtype]
    yield Check(FastPath.DECODING_STEP, uncompiled_error, tolerance)
    if device.uses(FastPath.COMPILED_DECODING):
        yield Check(FastPath.COMPILED_DECODING, decoding_error, tolerance)


def _step_checks(device: Device, *, compiles: bool, cuda_graphs: bool, streams: bool) -> Iterator[Check]:
    """Compares a small model's loss and gradients with those from the CPU in float32."""
    backend = backend_of(device)
    tolerance = _STEP_TOLERANCES[device.dtype]

    @cache
    def reference(bits: int | None) -> Arrays:
        return loss_and_gradients(device.plain_cpu(), RuntimeConfig(), bits, device.dtype)

    def step_error(runtime: RuntimeConfig, checked_device: Device) -> float:
        bits: int | None = 4
        if runtime.compile and not backend.can_compile_quantized_blocks(checked_device):
            bits = None
        try:
            actual = loss_and_gradients(checked_device, runtime, bits, device.dtype)
            return relative_error(actual, reference(bits))
        finally:
            if runtime.compile:
                backend.self_check_operations().forget_compiled()

    runtime = RuntimeConfig(recompute=1, loss_chunk=16, strict=True)
    yield Check("block", partial(step_error, runtime), tolerance)
    if compiles:  # A small block is no quicker to compile, so it is tried only where a run would compile.
        yield Check(FastPath.COMPILED_BLOCK, partial(step_error, replace(runtime, compile=True)), tolerance)
    if streams:
        yield Check("streamed block", partial(step_error, replace(runtime, stream=2)), tolerance)
    if cuda_graphs and device.uses(FastPath.CUDA_GRAPHS) and device.uses(FastPath.FLASH_ATTENTION):
        yield Check(
            FastPath.CUDA_GRAPHS, partial(step_error, replace(runtime, cuda_graphs=True, recompute=0)), tolerance
        )


def _matmul_error(device: Device, fast: bool) -> float:
    operations = backend_of(device).self_check_operations()
    errors = []
    for case in cases.matmul_cases(RandomInputs(device.dtype), every_format=device.uses(FastPath.TRITON)):
        errors.append(relative_error(operations.quantized_matmul(device, case, fast), case.expected()))
    return _worst(errors)


def _flash_attention_error(device: Device) -> float:
    operations = backend_of(device).self_check_operations()
    errors = []
    for case in cases.attention_cases(RandomInputs(device.dtype), with_cap=False):
        if case.head_dim <= FLASH_MAX_HEAD_DIM:
            errors.append(relative_error(operations.attention(device, case, varlen=True), case.expected()))
    return _worst(errors)


def _attention_error(device: Device, with_cap: bool) -> float:
    operations = backend_of(device).self_check_operations()
    attention_cases = cases.attention_cases(RandomInputs(device.dtype), with_cap=with_cap)
    errors = []
    for case in attention_cases:
        errors.append(relative_error(operations.attention(device, case, varlen=False), case.expected()))
    single_sequence = attention_cases[0]
    expected_output = single_sequence.expected()[0]
    errors.append(relative_error([operations.decoding(device, single_sequence)], [expected_output]))
    return _worst(errors)


def _plain_attention_error(device: Device) -> float:
    """Only plain attention can cap its scores."""
    return _attention_error(device.without(FastPath.FUSED_ATTENTION), with_cap=True)


def _paired_error(paired_check: PairedCheck, device: Device) -> float:
    actual, expected = paired_check(device, RandomInputs(device.dtype))
    return relative_error(actual, expected)


def _loss_error(device: Device) -> float:
    operations = backend_of(device).self_check_operations()
    errors = []
    for case in cases.loss_cases(RandomInputs(device.dtype), with_large_vocab=device.uses(FastPath.TRITON_LOSS)):
        errors.append(relative_error(operations.loss(device, case), case.expected()))
    return _worst(errors)


def _plain_loss_error(device: Device) -> float:
    return _loss_error(device.without(FastPath.TRITON_LOSS))


def _optimizer_error(device: Device) -> float:
    inputs = RandomInputs("float32")
    adapter = small_adapter(inputs)
    steps = []
    for number in (1, 2, 3):
        step = OptimizerStep(learning_rate=0.05, weight_decay=0.5, gradient_factor=0.25, number=number)
        grads = {name: inputs.normal(*weight.shape) for name, weight in adapter.tensors.items()}
        steps.append((step, grads))
    case = cases.OptimizerCase(ParameterLayout(adapter, small_spec()), adapter.tensors, steps)

    weights, norm = backend_of(device).self_check_operations().adamw(device, case)
    actual = [weights[name] - initial for name, initial in case.weights.items()]
    expected = [case.expected_change(name) for name in case.weights]
    actual.append(np.full((1, 1), norm))
    expected.append(np.full((1, 1), case.expected_norm()))
    return relative_error(actual, expected)


def _plain_optimizer_error(device: Device) -> float:
    return _optimizer_error(device.without(FastPath.FUSED_OPTIMIZER))


def _worst(errors: list[float]) -> float:
    return float(np.max(errors))  # Python's own `max` would pass over a NaN.

"""The checks that a device takes, and how close each must come."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from macft.backends.choice import backend_module
from macft.backends.devices import FLASH_MAX_HEAD_DIM, Device, FastPath
from macft.backends.model_runner import RuntimeConfig
from macft.backends.parameters import Parameters
from macft.backends.self_check import cases
from macft.backends.self_check.cases import Arrays, Draw, gap
from macft.backends.self_check.small_model import small_adapter, small_architecture, step_results

# In half precision, three to four times what right kernels give. In float32, a tenth of what TF32 would.
_OPERATION_TOLERANCES = {"float32": 3e-5, "float16": 4e-3, "bfloat16": 0.03}
_STEP_TOLERANCES = {"float32": 1e-4, "float16": 0.015, "bfloat16": 0.1}
_OPTIMIZER_TOLERANCE = 5e-5


@dataclass(frozen=True)
class Check:
    name: str
    """A `FastPath`, or the name of a plain way, which nothing can replace."""
    measure: Callable[[Device], float]
    tolerance: float
    instead_of: FastPath | None = None
    """For a plain way that runs only where this fast path has failed."""


def checks_for(device: Device, *, compiles: bool, records: bool, streams: bool) -> Iterator[Check]:
    """Operations come before the steps that are made of them, so a step is tried with only those that passed."""
    close, near = _OPERATION_TOLERANCES[device.dtype], _STEP_TOLERANCES[device.dtype]
    fast_product = FastPath.QUANTIZED_MATMUL if device.backend == "mlx" else FastPath.TRITON
    if device.backend == "mlx" or device.uses(fast_product):
        yield Check(fast_product, partial(_product, fast=True), close)
    yield Check(
        "plain quantized product with LoRA",
        partial(_product, fast=False),
        close,
        None if device.unpacks_from else fast_product,
    )
    if device.uses(FastPath.FLASH_ATTENTION):
        yield Check(FastPath.FLASH_ATTENTION, partial(_attention, route="flash"), close)
    yield Check(FastPath.FUSED_ATTENTION, partial(_attention, route="fused"), close)
    yield Check("plain attention", partial(_attention, route="plain"), close)
    if device.backend == "mlx":
        yield Check(FastPath.FUSED_GATED_DELTA, _gated_delta, close)
    yield Check("loss", _loss, close)
    yield Check(FastPath.FUSED_OPTIMIZER, _optimizer, _OPTIMIZER_TOLERANCE)
    yield Check("plain optimizer", _plain_optimizer, _OPTIMIZER_TOLERANCE, FastPath.FUSED_OPTIMIZER)
    reference = cache(partial(_reference_step, device))

    def step(device: Device, **settings: Any) -> float:
        runtime = RuntimeConfig(recompute=0 if settings.get("graphs") else 1, loss_chunk=16, strict=True, **settings)
        # Without its kernel, torch compiles only unquantized blocks.
        bits = None if runtime.compile and device.backend == "torch" and not device.uses(FastPath.TRITON) else 4
        try:
            return gap(step_results(device, runtime, bits, device.dtype), reference(bits))
        finally:
            if runtime.compile:
                backend_module(device.backend, "checks").forget_compiled()

    yield Check("block", step, near)
    if compiles:  # That is no quicker for a small block, so it is tried only where a run would do it.
        yield Check(FastPath.COMPILED_BLOCK, partial(step, compile=True), near)
    if streams:
        yield Check("streamed block", lambda device: step(device, stream=2), near)
    if records and device.uses(FastPath.CUDA_GRAPHS) and device.uses(FastPath.FLASH_ATTENTION):
        yield Check(FastPath.CUDA_GRAPHS, partial(step, graphs=True), near)


def _product(device: Device, fast: bool) -> float:
    run = backend_module(device.backend, "checks").product
    return _worst([gap(run(device, case, fast), case.expected()) for case in cases.products(Draw(device.dtype))])


def _attention(device: Device, route: str) -> float:
    runs = backend_module(device.backend, "checks")
    device = _without(device, FastPath.FUSED_ATTENTION) if route == "plain" else device
    given = cases.attentions(Draw(device.dtype), with_cap=route == "plain")
    if route == "flash":
        given = [case for case in given if case.head_dim <= FLASH_MAX_HEAD_DIM]
    gaps = [gap(runs.attention(device, case, varlen=route == "flash"), case.expected()) for case in given]
    return _worst([*gaps, gap([runs.decoding(device, given[0])], given[0].expected()[:1]) if route != "flash" else 0])


def _gated_delta(device: Device) -> float:
    return gap(*backend_module(device.backend, "checks").gated_delta(device, Draw(device.dtype)))


def _loss(device: Device) -> float:
    run = backend_module(device.backend, "checks").loss
    return _worst([gap(run(device, case), case.expected()) for case in cases.losses(Draw(device.dtype))])


def _optimizer(device: Device) -> float:
    draw, runs = Draw("float32"), backend_module(device.backend, "checks")
    adapter = small_adapter(draw)
    start = adapter.tensors
    grads = [{name: draw.normal(*value.shape) for name, value in start.items()} for _ in cases.UPDATES]
    with runs.on_device(device):
        parameters = Parameters(adapter, small_architecture())
        optimizer = backend_module(device.backend, "optimizer").Optimizer(parameters, start, device)
        for update, grad in zip(cases.UPDATES, grads):
            optimizer.restore("gradient", grad)
            norm = optimizer.norm()
            optimizer.update(update)
        moved = optimizer.state("weights")
    found = [moved[name] - value for name, value in start.items()]
    expected = [cases.adamw_change(value, [grad[name] for grad in grads]) for name, value in start.items()]
    last = np.concatenate([value.ravel() for value in grads[-1].values()]).astype(float)
    return gap([*found, np.full((1, 1), norm)], [*expected, np.full((1, 1), np.linalg.norm(last))])


def _plain_optimizer(device: Device) -> float:
    return _optimizer(_without(device, FastPath.FUSED_OPTIMIZER))


def _reference_step(device: Device, bits: int | None) -> Arrays:
    plain = Device(device.backend, "cpu", "float32", device.budget, "the CPU", failed=frozenset(FastPath))
    return step_results(plain, RuntimeConfig(), bits, device.dtype)


def _without(device: Device, path: FastPath) -> Device:
    return replace(device, failed=device.failed | {path})


def _worst(gaps: list[float]) -> float:
    return float(np.max(gaps))  # Python's own would pass over a NaN.

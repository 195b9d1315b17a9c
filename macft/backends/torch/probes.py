"""Connects a `Probe` to the model's layers on torch, with hooks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from macft.backends.probes import LayerCall, Probe, ProbeOps
from macft.backends.torch.arrays import to_host, upload
from macft.backends.torch.blocks import lora_layer
from macft.backends.torch.kernels.matmul import multiply
from macft.backends.torch.layers.experts import LoraExpertLinear
from macft.backends.torch.layers.lora import LoraLayer
from macft.backends.torch.model import TorchModel


def _outer_sum(first: Tensor, second: Tensor) -> Tensor:
    if first.ndim > 2:
        return torch.stack(list(map(_outer_sum, first, second)))
    return multiply(first.T.contiguous(), second.T.contiguous())


_OPS = ProbeOps(_outer_sum, lambda values, rows: values[upload(rows, values.device)], torch.cat, to_host)


@contextmanager
def connected(model: TorchModel, probe: Probe) -> Iterator[Callable[[int], None]]:
    """Has the layers report to the probe. Yields what is to be called at each block's end, with its index."""
    with ExitStack() as hooks:
        for module, block_spec in zip(model.blocks, model.spec.blocks):
            for path in block_spec.matrices:
                name = f"{block_spec.prefix}.{path}.weight"
                if name in probe.shapes:
                    hook = partial(_after_forward, probe, name)
                    hooks.enter_context(lora_layer(module, path).register_forward_hook(hook))
        yield probe.finish_block


def _after_forward(probe: Probe, name: str, layer: LoraLayer, args: tuple, output: Tensor) -> None:
    inputs = args[0].detach()
    experts = args[1].experts if isinstance(layer, LoraExpertLinear) else None

    def report(output_grad: Tensor | None) -> None:
        call = LayerCall(
            name,
            inputs=_as_tokens(inputs),
            experts=None if experts is None else experts.cpu().numpy(),
            output_grads=None if output_grad is None else _as_tokens(output_grad),
            codes=partial(_codes, layer),
        )
        probe.add(_OPS, call)

    if not probe.needs_grads:
        report(None)
    elif output.requires_grad:  # It does not in the first forward pass of a block that is recomputed.
        output.register_hook(report)


def _as_tokens(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1]).float()


def _codes(layer: LoraLayer, expert: int | None, rows: slice) -> Tensor:
    matrix = layer.frozen
    if expert is not None:
        matrix = matrix.select(expert)
    matrix = matrix.select(rows)
    assert matrix.scales is not None
    return (
        matrix._replace(scales=torch.ones_like(matrix.scales), biases=torch.zeros_like(matrix.scales)).dense().float()
    )

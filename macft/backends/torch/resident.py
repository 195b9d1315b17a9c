"""The training passes for a model that is wholly in memory: one autograd graph over all its blocks.

This is the usual way to train on torch, and the one that `torch.compile`, CUDA graphs and offloading work with. They
need autograd to own the whole backward pass. `tape.py` has the other way, in which the host steps in between blocks.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from macft.backends.runtime_config import RuntimeConfig
from macft.backends.torch.blocks import BlockForward, BlockOutput, hidden_states_of
from macft.backends.torch.layers.attention import VarlenLayout
from macft.backends.torch.model import BlockKwargs, DeviceBatch, TorchModel


class ResidentPasses:
    """Runs one micro-batch forward and backward. `sample_memory` tracks the peak at each block of both passes."""

    def __init__(self, model: TorchModel, sample_memory: Callable[[], None]) -> None:
        self._model = model
        self._sample_memory = sample_memory
        self.runtime = RuntimeConfig()

    def forward(self, batch: DeviceBatch, frozen_output: BlockOutput | None = None) -> Tensor:
        """Returns the final hidden states, (tokens, hidden_size), with their graph.

        If `frozen_output` is given, it stands for the blocks below the lowest adapted one.
        """
        first_trained = self._model.adapter.layout.first_layer

        def run_block(index: int, forward: BlockForward, args: tuple, kwargs: BlockKwargs) -> BlockOutput:
            if frozen_output is not None and index < first_trained:
                return frozen_output
            self._sample_memory()
            if self.runtime.compile:
                forward = partial(self._run_compiled, forward)
            if index < first_trained:
                with torch.no_grad():
                    return forward(*args, **kwargs)
            return self._run_trained_block(index - first_trained, forward, args, kwargs)

        with torch.enable_grad():
            return self._model.forward(batch, run_block)

    def backward(self, hidden: Tensor, grad: Tensor) -> None:
        """Adds to each trained tensor's gradient. `grad` is the loss's gradient with respect to `hidden`."""
        hidden.backward(grad)
        images = self._model.current_batch.images
        if images:
            images.hand_back_gradient()

    def _run_trained_block(self, depth: int, forward: BlockForward, args: tuple, kwargs: BlockKwargs) -> BlockOutput:
        """Runs the block that lies `depth` blocks above the lowest trained one."""
        if depth == 0 and self.runtime.compile:
            # With an input that needs a gradient, as the later blocks' do, it shares their compiled graph.
            module, hidden, *other_args = args
            if not hidden.requires_grad:
                args = (module, hidden.detach().requires_grad_(), *other_args)

        is_checkpointed = depth < self.runtime.recompute
        if not is_checkpointed:
            output = forward(*args, **kwargs)
        else:
            offloading = torch.autograd.graph.save_on_cpu(pin_memory=True) if self.runtime.offload else nullcontext()
            with offloading:
                output = checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)

        hidden = hidden_states_of(output)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self._sample_memory())
        return output

    def _run_compiled(self, forward: BlockForward, *args: object, **kwargs: Any) -> BlockOutput:
        """Marks each axis that varies between micro-batches as dynamic, so that one compilation serves them all."""
        num_tokens = len(self._model.current_batch.embedding_indices)
        for argument in tree_leaves((args, kwargs)):
            if isinstance(argument, Tensor) and argument.shape[:2] == (1, num_tokens):
                torch._dynamo.maybe_mark_dynamic(argument, 1)
        layout = kwargs["attention_layout"]
        if isinstance(layout, VarlenLayout):
            for indices in layout.index_tensors:
                torch._dynamo.maybe_mark_dynamic(indices, 0)
        if self._model.context.dropout_keys is not None:
            torch._dynamo.maybe_mark_dynamic(self._model.context.dropout_keys, 0)
        return _compiled_block(forward)(*args, **kwargs)


@cache
def _compiled_block(forward: BlockForward) -> BlockForward:
    """Compiles a block class's `forward`. That serves every block, since their weights are its inputs."""
    return torch.compile(forward)

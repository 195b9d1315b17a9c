"""How the blocks run in training: each kept or recomputed, and compiled or not. Autograd is the tape."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from macft.backends.model_runner import RuntimeConfig
from macft.backends.torch.layers.attention import InSequences
from macft.backends.torch.model import Context, TorchModel


class BlockPasses:
    def __init__(self, model: TorchModel, first_layer: int, watch_memory: Callable[[], None]) -> None:
        self._model, self._first, self._watch_memory = model, first_layer, watch_memory
        self.runtime = RuntimeConfig()

    def forward(self, context: Context, frozen: Any = None) -> Tensor:
        """The last hidden states. `frozen` stands for the result of the blocks below the lowest adapted one."""

        def run(index: int, *call: Any) -> Any:
            return frozen if frozen is not None and index < self._first else self._run(index, *call)

        with torch.enable_grad():
            return self._model.hidden(context, run)

    def backward(self, hidden: Tensor, grad: Tensor) -> None:
        """Adds to the gradient of each trained tensor."""
        hidden.backward(grad)

    def _run(self, index: int, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._watch_memory()
        if self.runtime.compile:
            forward = partial(self._compiled, forward)
        if index < self._first:
            with torch.no_grad():
                return forward(*args, **kwargs)
        if index == self._first and self.runtime.compile:  # One graph fewer to compile.
            args = args[0], args[1].detach().requires_grad_(), *args[2:]
        if index >= self._first + self.runtime.recompute:
            result = forward(*args, **kwargs)
        else:
            with torch.autograd.graph.save_on_cpu(pin_memory=True) if self.runtime.offload else nullcontext():
                result = checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
        states = result if isinstance(result, Tensor) else result[0]
        if states.requires_grad:
            states.register_hook(lambda _: self._watch_memory())
        return result

    def _compiled(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        count, places = len(self._model.context_in_use.tokens), kwargs["places"]
        for value in torch.utils._pytree.tree_leaves((args, kwargs)):
            if isinstance(value, Tensor) and value.shape[:2] == (1, count):
                torch._dynamo.maybe_mark_dynamic(value, 1)
        indices = [places.keys, places.query_starts, places.key_starts] if isinstance(places, InSequences) else []
        for tensor in (*indices, self._model.call.token_keys):
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return _compiled_block(forward)(*args, **kwargs)


@cache
def _compiled_block(forward: Callable[..., Any]) -> Callable[..., Any]:
    """One compiled function serves every block, since their weights are its inputs."""
    return torch.compile(forward)

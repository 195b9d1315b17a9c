"""Seeing, in a block's first pass, that transformers calls all that macft has put into it.

If a release went round macft's attention, the flat list of tokens would be read as one sequence, with no error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from macft.backends.refusals import ATTENTION, CONVOLUTION, not_replaced
from macft.backends.torch.layers.attention import Places
from macft.backends.torch.layers.decoding import AfterCaches
from macft.backends.torch.layers.lora import AdaptedExperts, AdaptedLinear
from macft.models.architecture import Architecture


@dataclass(frozen=True)
class _WatchedAttention:
    places: Places | AfterCaches
    uncalled: set[str]

    def attend(self, *args: Any) -> Tensor:
        self.uncalled.discard(ATTENTION)
        return self.places.attend(*args)


class CallCheck:
    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.unchecked = set(range(architecture.num_layers))
        """The blocks that have not run yet."""

    def run(self, index: int, forward: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """`forward(module, ...)`. Refuses the model if that leaves out a replacement."""
        block = self._architecture.blocks[index]
        watched: dict[str, nn.Module] = {
            f"its layer {path}": layer
            for path, layer in module.named_modules()
            if isinstance(layer, AdaptedLinear | AdaptedExperts)
        }
        uncalled = set(watched)
        if self._architecture.family.flat and block.mixes_rows:
            uncalled.add(CONVOLUTION)
            if mixer := find_mixer(module):
                watched[CONVOLUTION] = mixer
        if self._architecture.family.flat and block.attention:
            uncalled.add(ATTENTION)
            kwargs["places"] = _WatchedAttention(kwargs["places"], uncalled)
        hooks = [
            layer.register_forward_pre_hook(lambda *_, part=part: uncalled.discard(part))
            for part, layer in watched.items()
        ]
        try:
            result = forward(module, *args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()
        if uncalled:
            raise not_replaced(self._architecture, "torch", min(uncalled))
        self.unchecked.discard(index)
        return result


def find_mixer(block: nn.Module) -> nn.Module | None:
    """The layer that holds the block's convolution, and any recurrence after it."""
    for child in block.children():
        if any(isinstance(part, nn.Conv1d) for part in child.children()):
            return child
    return None

"""Checking, in each block's first pass, that transformers calls all that macft has put into it.

If a release bypassed macft's attention, the flat list of tokens would be read as one sequence, with no error.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from macft.backends.refusals import ATTENTION, CONVOLUTION, not_replaced
from macft.backends.torch.blocks import BlockForward, BlockOutput
from macft.backends.torch.layers.attention import AttentionLayout, AttentionSettings
from macft.backends.torch.layers.experts import LoraExperts
from macft.backends.torch.layers.lora import LoraLinear
from macft.models.spec import ModelSpec


@dataclass(frozen=True)
class _WatchedLayout:
    """Wraps an `AttentionLayout`, and strikes attention off `uncalled` when it is used."""

    layout: AttentionLayout
    uncalled: set[str]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        self.uncalled.discard(ATTENTION)
        return self.layout.attend(q, k, v, settings, scale, sinks)


class CallCheck:
    """Watches each block until it has passed once."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self.unchecked = set(range(spec.num_hidden_layers))
        """The blocks that have not run yet."""

    def run(self, index: int, forward: BlockForward, block: nn.Module, *args: object, **kwargs: Any) -> BlockOutput:
        """Calls `forward(block, ...)`, and refuses the model if that leaves out one of macft's replacements."""
        block_spec = self._spec.blocks[index]
        is_flat = self._spec.family.runs_on_distinct_tokens
        watched: dict[str, nn.Module] = {}
        for path, layer in block.named_modules():
            if isinstance(layer, LoraLinear | LoraExperts):
                watched[f"its layer {path}"] = layer
        uncalled = set(watched)

        if is_flat and block_spec.has_convolution_or_recurrence:
            uncalled.add(CONVOLUTION)
            mixer = find_mixer(block)
            if mixer:
                watched[CONVOLUTION] = mixer
        if is_flat and block_spec.attention:
            uncalled.add(ATTENTION)
            kwargs["attention_layout"] = _WatchedLayout(kwargs["attention_layout"], uncalled)

        hooks = []
        for part, layer in watched.items():
            hooks.append(layer.register_forward_pre_hook(lambda *_, part=part: uncalled.discard(part)))
        try:
            output = forward(block, *args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()

        if uncalled:
            raise not_replaced(self._spec, "torch", "transformers", min(uncalled))
        self.unchecked.discard(index)
        return output


def find_mixer(block: nn.Module) -> nn.Module | None:
    """Returns the layer that holds the block's convolution, and any recurrence after it."""
    for child in block.children():
        if any(isinstance(grandchild, nn.Conv1d) for grandchild in child.children()):
            return child
    return None

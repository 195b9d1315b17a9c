"""The description of a model to load."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from macft.adapters.adapter import Adapter
from macft.backends.devices import Device
from macft.backends.placement import Placement, place
from macft.models.weights.store import Weights


@dataclass(frozen=True)
class LoadSpec:
    """Says which weights and adapter a backend loads, and onto which device."""

    weights: Weights
    adapter: Adapter
    device: Device
    has_lm_head: bool
    """Whether the head over the vocabulary is needed."""
    dropout: float = 0.0
    """LoRA's dropout probability."""
    placement: Placement | None = None
    """Which blocks are streamed or on other ranks. By default the whole model is in memory."""
    between_blocks: Callable[[], None] = lambda: None
    """Is called before each streamed block, since one pass may take many minutes. It may raise."""

    @cached_property
    def resolved_placement(self) -> Placement:
        """The placement, with the default filled in."""
        return self.placement or place(self.weights.spec, self.device)

    def holds_matrices(self, index: int) -> bool:
        """Says whether this block's frozen matrices stay in memory. A block that is trained in full needs none."""
        block = self.weights.spec.blocks[index]
        return self.resolved_placement.is_resident(index) and not self.adapter.fully_trains(block)

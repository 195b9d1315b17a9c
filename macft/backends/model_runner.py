"""What the loop asks of a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np

from macft.adapters.adapter import Adapter, Tensors
from macft.backends.decoding.caches import Cache, Decoding, Slots
from macft.backends.decoding.sampling import Draws
from macft.backends.devices import Device
from macft.backends.placement import Placement, place
from macft.backends.process_group import ProcessGroup
from macft.data.batching.batches import MicroBatch
from macft.models.weights.store import Weights
from macft.recipe import Machine

Goal = Literal["gradient", "score", "hidden"]
ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8


@dataclass(frozen=True)
class RuntimeConfig:
    """How a step is run. None of it changes what is learned."""

    micro_batch_tokens: int = 2048
    recompute: int = 0
    """How many of the lowest trained layers keep only their input."""
    loss_chunk: int = 256
    offload: bool = False
    compile: bool = False
    stream: int = 0
    """How many blocks are read from disk in each pass."""
    group_tokens: int = 0
    """Micro-batches go through each block together, up to this many tokens. A larger one goes alone."""
    graphs: bool = False
    """Replay small micro-batches as CUDA graphs."""
    queues: bool = False
    """Have MLX queue a whole step, and not wait after each block to get its memory back."""
    keeps_attention: bool = False
    """Have MLX keep the weights of attention that is not fused, and not compute them again in the backward pass."""
    keeps_outputs: bool = False
    """Hold what the blocks below the lowest adapted one give for each example, for the later epochs."""
    reuses_heap: bool = False
    """For torch on a CPU: keep freed memory in the process, up to `trim_above`."""
    cache_bytes: int = 1 << 28
    """How much freed memory MLX may hold for reuse."""
    trim_above: int | None = None
    """The resident size past which torch on a CPU has the heap give back its holes."""

    strict: bool = False
    """Whether a failure to compile or record is an error, and not a reason to do without."""

    @property
    def settings(self) -> dict[str, Any]:
        """Those that a recipe can set."""
        return {key: value for key, value in vars(self).items() if key in Machine.model_fields}


@dataclass(frozen=True)
class LoadSpec:
    """What a backend loads."""

    weights: Weights
    adapter: Adapter
    device: Device
    has_lm_head: bool
    """Whether the head over the vocabulary is needed."""
    dropout: float = 0.0
    placement: Placement | None = None
    """By default the whole model is in memory."""
    between_blocks: Callable[[], None] = lambda: None
    """Called before each streamed block, since one pass may take many minutes. It may raise."""

    def holds_matrices(self, index: int) -> bool:
        """Frozen ones, in memory."""
        return self.placed.holds(index) and not self.adapter.replaces(self.weights.architecture.blocks[index])

    @cached_property
    def placed(self) -> Placement:
        return self.placement or place(self.weights.architecture, self.device)


@dataclass(frozen=True)
class BoundaryActivations:
    """A block's hidden states, on their way to the next rank or to the adapted blocks."""

    values: np.ndarray
    width: int = 0
    """The length of the tuple that they lead, where the block returns one."""

    def result(self, states: Any) -> Any:
        """In the place of a block's that another rank computes."""
        return (states, *[None] * (self.width - 1)) if self.width else states


@dataclass(frozen=True)
class Update:
    learning_rate: float
    weight_decay: float
    gradient_factor: float
    """Undoes the loss scale, and clips."""
    number: int
    """Counts updates from 1, for Adam's bias correction."""


class ModelRunner(Protocol):
    def configure(self, runtime: RuntimeConfig) -> None: ...

    def accumulate(self, batch: MicroBatch, loss_scale: float, frozen: BoundaryActivations | None = None) -> None:
        """Adds the batch's gradient, times `loss_scale`. It need not wait for the device.

        Given what `frozen_outputs` gives, it leaves those blocks out.
        """

    def frozen_outputs(self, batch: MicroBatch) -> BoundaryActivations:
        """Of the last block below the lowest adapted one."""

    def forward(
        self, batches: Sequence[MicroBatch], inputs: Sequence[BoundaryActivations] | None, goal: Goal
    ) -> list[Any]:
        """A group of micro-batches through this rank's blocks. Returns their tapes, for one of the next three."""

    def boundary_activations(self, tapes: list[Any]) -> list[BoundaryActivations]:
        """What the next rank takes as its `inputs`. It leaves the tapes for `backward`."""

    def results(self, tapes: list[Any], goal: Goal) -> list[np.ndarray]:
        """On the last rank: what `score` or `hidden` gives."""

    def backward(self, tapes: list[Any], grads: Sequence[np.ndarray] | None, loss_scale: float) -> list[np.ndarray]:
        """Adds the gradient, from the loss or from the next rank's `grads`. Returns those that the one before needs."""

    def wait(self) -> dict[str, float]:
        """The loss and the objective's other totals so far, once the device is done."""

    def gradient_norm(self, group: ProcessGroup) -> float:
        """Sums the gradient across the ranks, and measures it."""

    def update(self, update: Update) -> None:
        """Takes an AdamW step, and clears the gradient."""

    def discard(self) -> None:
        """Clears the gradient."""

    def score(self, batch: MicroBatch) -> np.ndarray:
        """At each loss position: the target's log-probability, or with no targets the classifier's logits."""

    def hidden(self, batch: MicroBatch, decoding: Decoding | None = None) -> np.ndarray:
        """The last hidden states at the loss positions. With `decoding`, the tokens are added to its caches."""

    def logits(self, batch: MicroBatch) -> np.ndarray:
        """Over the vocabulary, at the loss positions."""

    def next_tokens(self, batch: MicroBatch, decoding: Decoding, draws: Draws | None) -> list[int]:
        """The token that follows each loss position."""

    def refill(self, slots: Slots, sources: Sequence[int | Cache], shape: tuple[int, int]) -> None:
        """See `Slots.refill`."""

    def use(self, adapter: Adapter) -> None:
        """Answers with another adapter of the same base from here on. Each stays on the device."""

    def fault(self, batch: MicroBatch) -> str | None:
        """How the library's code uses the model's layers otherwise than macft counts on, if it does."""

    def state(self, part: str, *, copy: bool = True) -> Tensors:
        """`weights`, `gradient`, or Adam's `exp_avg` or `exp_avg_sq`, of this rank's blocks, under the adapter's names.

        Without `copy`, they may be the backend's own memory, to be read before the next step.
        """

    def restore(self, part: str, tensors: Tensors) -> None: ...

    def peak_memory(self) -> int:
        """The peak since the last call."""

    def release_memory(self) -> None:
        """Gives the system back the freed memory that the framework has cached for reuse."""

    def is_out_of_memory(self, error: Exception) -> bool: ...

    def close(self) -> None:
        """Frees the model, and gives back any limit that was set."""

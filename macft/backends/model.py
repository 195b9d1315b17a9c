"""The parts of a loaded model that both backends have: the frozen model, its adapter and its LM head.

Each backend subclasses them in its `model.py`, `adapter.py` and `layers/lm_head.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from macft.adapters.adapter import ROWS, Adapter
from macft.backends.load_spec import LoadSpec
from macft.backends.optimizer import FlatAdamW
from macft.backends.parameters import OUTSIDE_BLOCKS, ParameterLayout
from macft.data.batching.objectives import Array, Framework, LogitScaling
from macft.models.weights.quantization import Weight

if TYPE_CHECKING:
    from macft.backends.decoding.mixed_lora import MixedLora
    from macft.backends.streaming.stream import WeightStream


class DeviceArray(Protocol):
    """A `torch.Tensor` or an `mlx.core.array`."""

    def tolist(self) -> list: ...

    def __getitem__(self, index: int) -> Self: ...


ArrayT = TypeVar("ArrayT", bound=DeviceArray)
SliceT = TypeVar("SliceT")
"""A backend's form of some rows of the LM head's matrix, with their bias."""


class DeviceAdapter(ABC, Generic[ArrayT]):
    """Holds an adapter's tensors on the device, inside the optimizer that trains them."""

    optimizer: FlatAdamW

    def __init__(self, adapter: Adapter, load_spec: LoadSpec) -> None:
        self.on_host = adapter
        """The adapter as it was loaded. Its tensors do not follow training."""
        self.layout = ParameterLayout(adapter, load_spec.weights.spec, load_spec.resolved_placement.layers)
        self.new_tokens = adapter.tokens
        """The tokens whose rows of the embedding and of the LM head are trained."""

    @abstractmethod
    def tensors(self, index: int) -> Mapping[str, ArrayT]:
        """Returns the trained tensors of one block, or those `OUTSIDE_BLOCKS`, by name."""

    def token_rows(self, module: str) -> ArrayT | None:
        """Returns the trained rows of the embedding or the LM head, (new tokens, hidden_size), if there are any."""
        if not self.new_tokens:
            return None
        return self.tensors(OUTSIDE_BLOCKS).get(f"{module}.{ROWS}")


class TargetScores(NamedTuple, Generic[ArrayT]):
    """What the LM head computes for the target token at each loss position."""

    log_probs: ArrayT
    """(positions,)"""
    hidden_grads: ArrayT | None = None
    """(positions, hidden_size): each log-probability's gradient w.r.t. its hidden state, if that was asked for."""
    logsumexp: ArrayT | None = None
    """(positions,): of each position's logits. It is there whenever the gradients are."""
    rest_logsumexp: ArrayT | None = None
    """(positions,): of the logits of the tokens that a soft target does not name. It comes with their gradients."""
    top_token: ArrayT | None = None
    """(positions,): the model's likeliest token. It comes with soft targets that are scored without gradients."""


@dataclass(frozen=True)
class LogitOps:
    """What `top_tokens.py` needs of a backend. `values` is (positions, width), and `columns` is (positions, count)."""

    framework: Framework
    to_float32: Callable[[Array], Array]
    gather: Callable[[Array, Array], Array]
    """Takes `values` and `columns`, and returns each row's values in its columns."""
    scatter_add: Callable[[Array, Array, Array], Array]
    """Takes `values`, `columns` and what to add there, and returns the sums. It may overwrite `values`."""
    top_columns: Callable[[Array, int], Array]
    """Takes `values` and a count, and returns the columns of each row's largest values, in any order."""
    exp: Callable[[Array], Array]
    """It may overwrite its input."""
    evaluate: Callable[[list[Array]], object]
    """Computes arrays that are lazy."""


class LmHead(ABC, Generic[ArrayT, SliceT]):
    """Projects hidden states onto the vocabulary.

    A large head is multiplied in slices of the vocabulary, and those may be streamed from disk.
    """

    ops: LogitOps

    def __init__(self, load_spec: LoadSpec, stream: "WeightStream") -> None:
        self._load_spec = load_spec
        self._stream = stream
        self._is_needed = load_spec.has_lm_head and load_spec.resolved_placement.is_last
        self.is_sliced = bool(load_spec.resolved_placement.head_slices)
        self._is_streamed = bool(stream.head_units)

    @abstractmethod
    def logits(self, hidden: ArrayT) -> ArrayT:
        """Maps `hidden`, (positions, hidden_size), to float32 logits, (positions, vocab_size)."""

    @abstractmethod
    def slice_logits(self, head: SliceT, hidden: ArrayT, scaling: LogitScaling) -> ArrayT:
        """Maps `hidden`, (positions, hidden_size), to float32 logits, (positions, tokens in the slice)."""

    @abstractmethod
    def slice_hidden_grads(self, head: SliceT, hidden: ArrayT, logit_grads: ArrayT) -> ArrayT:
        """Carries `logit_grads`, (positions, tokens in the slice), back through the slice's matrix to `hidden`."""

    def expect_second_pass(self) -> None:
        """Says that `slices` is about to be gone through twice, so that a streamed head is read ahead both times."""
        self._stream.expect_head()

    def _resident_weights(self) -> Mapping[str, Weight]:
        """Reads those of the head's `weight` and `bias` that stay in memory on this rank."""
        if not self._is_needed:
            return {}
        return self._load_spec.weights.lm_head(matrix=not self._is_streamed)

    def scaling(self, temperature: float = 1.0) -> LogitScaling:
        return LogitScaling.of(self._load_spec.weights.spec, temperature)

    def slices(self) -> Generator[tuple[int, SliceT]]:
        """Yields (first token id, slice) for each slice. A head that is not sliced is one slice.

        The next streamed slice may overwrite this one, so whatever reads it must have been computed by then.
        """
        vocab_size = self._load_spec.weights.spec.vocab_size
        for number, token_ids in enumerate(self._load_spec.resolved_placement.head_slices or [range(vocab_size)]):
            if self._is_streamed:
                with self._stream.load(self._stream.head_units[number], self._attach_streamed):
                    yield token_ids.start, self._streamed_slice(token_ids)
            else:
                yield token_ids.start, self._resident_slice(token_ids)

    @abstractmethod
    def _resident_slice(self, token_ids: range) -> SliceT:
        """Returns these tokens' rows of a head that is in memory."""

    @abstractmethod
    def _attach_streamed(self, weights: dict[str, Weight], view: Callable[[np.ndarray], ArrayT]) -> None:
        """Takes the slice that the stream has just read."""

    @abstractmethod
    def _streamed_slice(self, token_ids: range) -> SliceT:
        """Returns the slice that was last attached, which holds these tokens' rows."""


class LayerContext(Protocol):
    """The part of a backend's `ForwardContext` that the host logic sets."""

    mixed_lora: "MixedLora | None"


class FrozenModel(ABC, Generic[ArrayT]):
    """The text model of mlx-lm or transformers, with macft's layers in it and the checkpoint's weights."""

    stream: "WeightStream"
    lm_head: LmHead
    adapter: DeviceAdapter[ArrayT]
    """The adapter that is in use."""
    mixed_lora: "MixedLora"
    context: LayerContext

    def __init__(self, load_spec: LoadSpec) -> None:
        self.load_spec = load_spec
        self.spec = load_spec.weights.spec

    @abstractmethod
    def weights_changed(self) -> None:
        """Renews whatever is derived from the adapter's weights, such as DoRA's norms."""

    @abstractmethod
    def block_loaded(self, index: int) -> AbstractContextManager[None]:
        """Has a block's matrices in place within the `with`. Those of a streamed block are taken away after it."""

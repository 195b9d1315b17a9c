"""Translating between a Hugging Face checkpoint's weights and macft's.

macft's have the names that transformers gives them in memory. A linear layer is (outputs, inputs), and each
projection of a mixture is (num_experts, outputs, inputs), under a name such as `experts.gate_proj.weight`.

A checkpoint has its experts either one at a time, or stacked with the gate and the up projection fused.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from macft.errors import MacftError
from macft.models.families.family import Family, Pairs, renamed
from macft.models.weights.packed_formats import StoredWeight, swap_last_axes
from macft.models.weights.quantization import Weight, joined

_ONE_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<projection>\w+)\.(?P<part>weight|bias)")
_FUSED_EXPERTS = re.compile(r"(?P<experts>.*\.experts)\.(?P<projection>(gate_up|up|down)_proj)(?P<bias>_bias)?")
_MACFT_EXPERTS = re.compile(r"(?P<experts>.*\.experts)\.(?P<projection>\w+)\.(?P<part>weight|bias)")
# Mixtral's checkpoints, and those modelled on them, number an expert's projections.
_FROM_NUMBERED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_TO_NUMBERED = {name: numbered for numbered, name in _FROM_NUMBERED.items()}

NamedTensor = tuple[str, np.ndarray]


@dataclass(frozen=True)
class PublishedLayout:
    """How a checkpoint had its weights, so that an export can have them the same way."""

    family: Family
    names: Pairs = ()
    """Those of the family's `checkpoint_names` that this checkpoint uses."""
    unrenamed: frozenset[str] = frozenset()
    """The weights that it stores under macft's names."""
    separate_experts: frozenset[str] = frozenset()
    """The projections that it stores one expert at a time."""
    numbered_experts: bool = False
    """Whether it calls those projections w1, w2 and w3."""

    def publish(self, tensors: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
        """Yields macft's tensors as the checkpoint would hold them. A gate must come before its up projection."""
        waiting_gates: dict[str, np.ndarray] = {}
        for name, values in tensors:
            match = _MACFT_EXPERTS.fullmatch(name)
            if not match:
                yield self._publish_plain(name, values)
            elif name in self.separate_experts:
                yield from self._publish_separately(match, values)
            elif match["projection"] == "gate_proj":
                waiting_gates[match["part"]] = values
            elif match["projection"] == "up_proj" and match["part"] in waiting_gates:
                values = self._fuse(waiting_gates.pop(match["part"]), values)
                yield self._publish_stacked(match, "gate_up_proj", values)
            else:
                yield self._publish_stacked(match, match["projection"], values)

    def _publish_plain(self, name: str, values: np.ndarray) -> NamedTensor:
        if _is_transposed(self.family, name, values.ndim):
            values = values.T
        if name in self.unrenamed:
            return name, values
        return renamed(name, self.names), values

    def _publish_separately(self, match: re.Match[str], values: np.ndarray) -> Iterator[NamedTensor]:
        projection = match["projection"]
        if self.numbered_experts:
            projection = _TO_NUMBERED[projection]
        for index, expert in enumerate(values):
            yield renamed(f"{match['experts']}.{index}.{projection}.{match['part']}", self.names), expert

    def _publish_stacked(self, match: re.Match[str], projection: str, values: np.ndarray) -> NamedTensor:
        name = f"{match['experts']}.{projection}"
        if match["part"] == "bias":
            name += "_bias"
        if self.family.interleaved_experts and values.ndim == 3:
            values = values.swapaxes(1, 2)
        return renamed(name, self.names), values

    def _fuse(self, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
        """Joins two of (num_experts, outputs, ...) into one of (num_experts, 2 * outputs, ...)."""
        axis = 2 if self.family.interleaved_experts else 1
        return np.stack([gate, up], axis=axis).reshape(len(up), -1, *up.shape[2:])


def from_published(
    published: dict[str, StoredWeight], family: Family
) -> tuple[dict[str, StoredWeight], PublishedLayout]:
    """Returns a checkpoint's weights under macft's names and in its shapes, and the layout that they had."""
    renames = _renames_in_use(family, published)
    weights: dict[str, StoredWeight] = {}
    separate_experts: dict[str, dict[int, StoredWeight]] = {}
    is_numbered = False
    for published_name, weight in published.items():
        name = renamed(published_name, renames, backward=True)
        one_expert = _ONE_EXPERT.fullmatch(name)
        fused = _FUSED_EXPERTS.fullmatch(name)
        if one_expert:
            projection = one_expert["projection"]
            if projection in _FROM_NUMBERED:
                is_numbered = True
                projection = _FROM_NUMBERED[projection]
            stacked_name = f"{one_expert['experts']}.{projection}.{one_expert['part']}"
            separate_experts.setdefault(stacked_name, {})[int(one_expert["index"])] = weight
        elif fused:
            weights |= _unfused(fused, weight, family)
        elif _is_transposed(family, name, len(weight.shape)):
            weights[name] = weight.changed(weight.shape[::-1], _transpose)
        else:
            weights[name] = weight
    for name, experts in separate_experts.items():
        weights[name] = _stacked(name, experts)

    layout = PublishedLayout(
        family,
        renames,
        unrenamed=frozenset(weights.keys() & published.keys()),
        separate_experts=frozenset(separate_experts),
        numbered_experts=is_numbered,
    )
    return weights, layout


def half_of(size: int, index: int, *, interleaved: bool) -> slice:
    """Returns the gate's outputs (index 0) or the up projection's (1), among the `size` that they have together."""
    if interleaved:
        return slice(index, None, 2)
    return slice(index * size // 2, (index + 1) * size // 2)


def _renames_in_use(family: Family, published: dict[str, StoredWeight]) -> Pairs:
    renames = []
    for usual, stored in family.checkpoint_names:
        if any(stored in f"^{name}" for name in published):
            renames.append((usual, stored))
    return tuple(renames)


def _is_transposed(family: Family, name: str, ndim: int) -> bool:
    return family.transposed and ndim == 2 and f".{family.layers}." in name


def _transpose(values: Weight) -> np.ndarray:
    return np.ascontiguousarray(np.asarray(values).T)


def _unfused(match: re.Match[str], weight: StoredWeight, family: Family) -> dict[str, StoredWeight]:
    """Returns macft's weights for one tensor of stacked experts. A fused gate and up projection gives two."""
    experts = match["experts"]
    part = "bias" if match["bias"] else "weight"
    if family.interleaved_experts and part == "weight" and not weight.bits:
        weight = swap_last_axes(weight)
    if match["projection"] != "gate_up_proj":
        return {f"{experts}.{match['projection']}.{part}": weight}

    num_experts, fused_outputs, *inputs = weight.shape
    waiting_halves: dict[int, Weight] = {}  # Both halves are cut from one read.

    def read_half(index: int, _rows: np.ndarray | None) -> Weight:
        if index not in waiting_halves:
            fused = weight.read(None)
            for half in (0, 1):
                outputs = half_of(fused_outputs, half, interleaved=family.interleaved_experts)
                # Joining a single piece copies it, whether it is packed or not.
                waiting_halves[half] = joined([fused[:, outputs]], np.concatenate)
        return waiting_halves.pop(index)

    half_shape = (num_experts, fused_outputs // 2, *inputs)
    return {
        f"{experts}.gate_proj.{part}": weight.derived(half_shape, partial(read_half, 0)),
        f"{experts}.up_proj.{part}": weight.derived(half_shape, partial(read_half, 1)),
    }


def _stacked(name: str, experts: dict[int, StoredWeight]) -> StoredWeight:
    """Returns one weight for a projection that is stored one expert at a time."""
    num_experts = len(experts)
    if sorted(experts) != list(range(num_experts)):
        raise MacftError(f"The checkpoint lacks one of the experts of {name}.")

    def read(_rows: np.ndarray | None) -> Weight:
        return joined([experts[index].read(None) for index in range(num_experts)], np.stack)

    return experts[0].derived((num_experts, *experts[0].shape), read)

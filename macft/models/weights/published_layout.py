"""Between a Hugging Face checkpoint's weights and macft's.

macft's have the names that transformers gives them in memory. A linear layer is [outputs, inputs], and each
projection of a mixture is [experts, outputs, inputs], as `experts.gate_proj.weight`.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from macft.errors import MacftError
from macft.models.families.family import Family, Pairs, renamed
from macft.models.weights.packed_formats import StoredWeight
from macft.models.weights.quantization import Weight, joined

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.(weight|bias)")
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj(_bias)?")
_STACKED = re.compile(r"(.*\.experts)\.(\w+)\.(weight|bias)")
_NUMBERED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


@dataclass(frozen=True)
class PublishedLayout:
    """How a checkpoint had its weights, so that an export has them the same way."""

    family: Family
    names: Pairs = ()
    unrenamed: frozenset[str] = frozenset()
    separate_experts: frozenset[str] = frozenset()
    """The projections that are stored one expert at a time."""
    numbered_experts: bool = False

    def publish(self, tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
        """A gate must come before its up projection."""
        gates: dict[str, np.ndarray] = {}
        for name, values in tensors:
            found = _STACKED.fullmatch(name)
            if not found:
                published = name if name in self.unrenamed else renamed(name, self.names)
                yield published, values.T if _is_transposed(self.family, name, values.ndim) else values
            elif name in self.separate_experts:
                projection = (
                    {ours: theirs for theirs, ours in _NUMBERED.items()}[found[2]]
                    if self.numbered_experts
                    else found[2]
                )
                for index, one in enumerate(values):
                    yield renamed(f"{found[1]}.{index}.{projection}.{found[3]}", self.names), one
            elif found[2] == "gate_proj":
                gates[found[3]] = values
            else:
                projection, interleaved = found[2], self.family.interleaved_experts
                if projection == "up_proj" and found[3] in gates:
                    pair = np.stack([gates.pop(found[3]), values], axis=2 if interleaved else 1)
                    projection, values = "gate_up_proj", pair.reshape(len(values), -1, *values.shape[2:])
                name = f"{found[1]}.{projection}{'_bias' if found[3] == 'bias' else ''}"
                yield renamed(name, self.names), values.swapaxes(1, 2) if interleaved and values.ndim == 3 else values


def from_published(stored: dict[str, StoredWeight], family: Family) -> tuple[dict[str, StoredWeight], PublishedLayout]:
    names = tuple(pair for pair in family.published if any(pair[1] in f"^{name}" for name in stored))
    weights: dict[str, StoredWeight] = {}
    separate: dict[str, dict[int, StoredWeight]] = {}
    is_numbered = False
    for published, weight in stored.items():
        name = renamed(published, names, backward=True)
        if found := _ONE_EXPERT.fullmatch(name):
            is_numbered |= found[3] in _NUMBERED
            separate.setdefault(f"{found[1]}.{_NUMBERED.get(found[3], found[3])}.{found[4]}", {})[int(found[2])] = (
                weight
            )
        elif found := _FUSED.fullmatch(name):
            weights |= _unfused(found[1], found[2], "bias" if found[3] else "weight", weight, family)
        elif _is_transposed(family, name, len(weight.shape)):
            weights[name] = weight.changed(weight.shape[::-1], lambda values: np.ascontiguousarray(values.T))
        else:
            weights[name] = weight
    weights |= {name: _stacked(name, experts) for name, experts in separate.items()}
    return weights, PublishedLayout(
        family, names, frozenset(weights.keys() & stored.keys()), frozenset(separate), is_numbered
    )


def half_of(size: int, index: int, *, interleaved: bool) -> slice:
    """The gate's outputs (0) or the up projection's (1), among the `size` that they have together."""
    return slice(index, None, 2) if interleaved else slice(index * size // 2, (index + 1) * size // 2)


def _is_transposed(family: Family, name: str, rank: int) -> bool:
    return family.transposed and rank == 2 and f".{family.layers}." in name


def _unfused(experts: str, projection: str, part: str, weight: StoredWeight, family: Family) -> dict[str, StoredWeight]:
    if family.interleaved_experts and part == "weight" and not weight.bits:
        weight = weight.changed((weight.shape[0], *weight.shape[:0:-1]), lambda values: values.swapaxes(1, 2))
    if projection != "gate_up":
        return {f"{experts}.{projection}_proj.{part}": weight}
    count, size, *rest = weight.shape

    waiting: dict[int, Weight] = {}  # Both halves are cut from one read.

    def half(index: int) -> StoredWeight:
        def read(_: np.ndarray | None) -> Weight:
            if index not in waiting:
                both = weight.read(None)
                for side in (0, 1):
                    rows = half_of(size, side, interleaved=family.interleaved_experts)
                    waiting[side] = joined([both[:, rows]], np.concatenate)
            return waiting.pop(index)

        return replace(weight.changed((count, size // 2, *rest), lambda values: values), read=read)

    return {f"{experts}.gate_proj.{part}": half(0), f"{experts}.up_proj.{part}": half(1)}


def _stacked(name: str, experts: dict[int, StoredWeight]) -> StoredWeight:
    if sorted(experts) != list(range(len(experts))):
        raise MacftError(f"The checkpoint lacks one of the experts of {name}.")
    first, count = experts[0], len(experts)
    return replace(
        first,
        shape=(count, *first.shape),
        read=lambda _: joined([experts[index].read(None) for index in range(count)], np.stack),
        packed_bytes=first.packed_bytes and first.packed_bytes * count,
        in_file=None,
    )

"""An adapter in memory: all that is trained, in float32, under PEFT's names."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from macft.errors import MacftError, listing, suggestion
from macft.models.architecture import ACTIVATIONS, Architecture
from macft.models.blocks import Block
from macft.models.weights.quantization import as_float32
from macft.models.weights.store import Weights
from macft.recipe import Lora

A, B = "lora_A.weight", "lora_B.weight"
MAGNITUDE, ROWS = "lora_magnitude_vector", "token_adapter.trainable_tokens_delta"
Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Unread:
    """A float32 tensor of the base, which is read whenever NumPy asks for it."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        return self.read()


@dataclass(frozen=True)
class Adapter:
    tensors: Tensors = field(default_factory=dict)
    """`MODULE.lora_A.weight` [rank, inputs], `MODULE.lora_B.weight` [outputs, rank], and the head's layers.

    For experts, both have a first axis of experts. DoRA adds a `MAGNITUDE` to each module, and tokens have `ROWS`.
    """
    scales: dict[str, float] = field(default_factory=dict)
    """What each adapted module's `B @ A` is multiplied by."""
    whole: frozenset[str] = frozenset()
    """The tensors that take the place of the base's own, in full tuning."""
    tokens: tuple[int, ...] = ()
    """Whose `ROWS` it has."""

    @property
    def head(self) -> Tensors:
        others = (
            name for name in self.tensors if name not in self.whole and not name.endswith((A, B, MAGNITUDE, ROWS))
        )
        return {name: self.tensors[name] for name in others}

    @property
    def is_dora(self) -> bool:
        return any(name.endswith(MAGNITUDE) for name in self.tensors)

    @property
    def changes_blocks(self) -> bool:
        return bool(self.scales or self.whole)

    def replaces(self, block: Block) -> bool:
        return any(name.startswith(f"{block.prefix}.") for name in self.whole)

    def rank(self, module: str) -> int:
        return self.tensors[f"{module}.{A}"].shape[-2]

    def adapts_experts(self, module: str) -> bool:
        return self.tensors[f"{module}.{A}"].ndim == 3

    def update(self, module: str, outputs: slice = slice(None)) -> np.ndarray:
        """What the adapter adds to a module's weight."""
        return (self.tensors[f"{module}.{B}"][..., outputs, :] * np.float32(self.scales[module])) @ self.tensors[
            f"{module}.{A}"
        ]

    def with_head(self, head: Tensors) -> "Adapter":
        old = self.head
        return replace(self, tensors={name: own for name, own in self.tensors.items() if name not in old} | head)

    def without_lora(self) -> "Adapter":
        """Or any other change to the blocks."""
        return Adapter(
            self.head | {name: own for name, own in self.tensors.items() if name.endswith(ROWS)}, tokens=self.tokens
        )

    def first_layer(self, architecture: Architecture) -> int:
        """The lowest adapted block: no gradient is needed below it."""
        prefix = architecture.block_prefix(0).removesuffix("0")
        layers = (int(name.removeprefix(prefix).split(".")[0]) for name in (*self.scales, *self.whole))
        return 0 if self.tokens else min(layers, default=architecture.num_layers)


def adapted_modules(architecture: Architecture, lora: Lora) -> dict[str, tuple[int, ...]]:
    """The modules that a recipe adapts, with their (outputs, inputs), or (experts, outputs, inputs)."""
    blocks = architecture.blocks
    paths = list(dict.fromkeys(path for block in blocks for path in block.linears))
    if not paths:
        raise MacftError(f"This {architecture.model_type} model has no linear layer that macft can adapt.")
    short = list(dict.fromkeys(path.rpartition(".")[2] for path in paths))
    targets = [path for path in paths if not set(path.split(".")) & set(architecture.family.unadapted)]
    for target in [] if lora.targets == "all" else (targets := lora.targets):
        if not any(f".{path}".endswith(f".{target}") for path in paths):
            raise MacftError(
                f"lora.targets: this model has no {target}. It has {listing(short)}.{suggestion(target, short)}"
            )
        if target.endswith("out_proj") and "out_proj" in architecture.family.unadapted:
            raise MacftError(f"lora.targets: PEFT cannot load an adapter on the out_proj of {architecture.model_type}.")
    if lora.experts and not any(block.experts for block in blocks):
        raise MacftError("lora.experts: this model has no experts.")
    modules: dict[str, tuple[int, ...]] = {}
    for block in (blocks[index] for index in chosen_layers(architecture, lora)):
        chosen = {p: shape for p, shape in block.linears.items() if f".{p}".endswith(tuple(f".{t}" for t in targets))}
        chosen = {p: shape for p, shape in chosen.items() if p in targets or lora.targets != "all"}
        chosen |= block.fused_experts if lora.experts else {}
        modules |= {f"{block.prefix}.{path}": shape for path, shape in chosen.items()}
    if not modules:
        raise MacftError(f"lora.targets: the layers in lora.layers have no {listing(targets)}.")
    return modules


def chosen_layers(architecture: Architecture, lora: Lora) -> list[int]:
    depth = architecture.num_layers
    count = depth if lora.layers == "all" else lora.layers
    layers = sorted(set(count)) if isinstance(count, list) else range(depth - count, depth)
    if layers[0] < 0 or layers[-1] >= depth:
        raise MacftError(f"lora.layers cannot be {lora.layers}: this model has {depth} layers, numbered from 0.")
    return list(layers)


def new_adapter(architecture: Architecture, lora: Lora, seed: int) -> Adapter:
    """Starts as PEFT does: A uniform within 1/sqrt(inputs), and B zero, so that the model is unchanged."""
    tensors: Tensors = {}
    modules = adapted_modules(architecture, lora)
    for module, (*stack, outputs, inputs) in modules.items():
        uniform = random_for(seed, module).random((*stack, lora.rank, inputs), np.float32)
        tensors[f"{module}.{A}"] = (2 * uniform - 1) * np.float32(inputs**-0.5)
        tensors[f"{module}.{B}"] = np.zeros((*stack, outputs, lora.rank), np.float32)
    return Adapter(tensors, dict.fromkeys(modules, lora.alpha / lora.rank))


def head_shapes(architecture: Architecture, label_count: int) -> dict[str, tuple[int, ...]]:
    head, hidden, config = architecture.family.head, architecture.hidden_size, architecture.config
    shapes: dict[str, tuple[int, ...]] = {f"{head.output}.weight": (label_count, hidden)}
    if head.dense:
        shapes |= {f"{head.output}.bias": (label_count,), f"{head.dense}.weight": (hidden, hidden)}
        shapes |= {f"{head.dense}.bias": (hidden,)} if not head.norm or config.classifier_bias else {}
    if head.norm:
        shapes |= {f"{head.norm}.{part}": (hidden,) for part in ("weight", "bias")[: 1 + config.norm_bias]}
    return shapes


def head_activation(architecture: Architecture) -> str:
    name = architecture.family.head.activation or ""
    if (name := getattr(architecture.config, name, name)) not in ACTIVATIONS:
        raise MacftError(f"The activation {name} is not supported. These are: {listing(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def stored_head(weights: Weights, label_count: int) -> Tensors:
    """The parts of a head of this size that the checkpoint has."""
    shapes = head_shapes(weights.architecture, label_count)
    present = [name for name, shape in shapes.items() if name in weights and weights.stored[name].shape == shape]
    return {name: as_float32(weights.weight(name)) for name in present}


def new_head(architecture: Architecture, label_count: int, seed: int) -> Tensors:
    # A decoder's hidden states are large and wide: at the encoders' spread, its first guesses would be confident.
    spread = np.float32(0.02 if architecture.family.is_encoder else 0.1 * architecture.hidden_size**-0.5)
    return {
        name: random_for(seed, name).standard_normal(shape, np.float32) * spread
        if len(shape) == 2
        else np.full(shape, name.endswith("weight"), np.float32)
        for name, shape in head_shapes(architecture, label_count).items()
    }


def dropout_keys(module: str, inputs: int) -> np.ndarray:
    """An odd multiplier for each input feature. Times a token's key, it decides whether the feature is dropped."""
    return (random_for(0, module).integers(0, 1 << 32, inputs, np.uint32) | np.uint32(1)).view(np.int32)


def dropout_threshold(share: float) -> int:
    """The int32 below which a product of keys means "dropped"."""
    return int((share - 0.5) * (1 << 32))


def random_for(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])

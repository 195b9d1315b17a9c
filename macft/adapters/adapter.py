"""`Adapter`: all that is trained, in memory, in float32 and under PEFT's names."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from macft.errors import MacftError, listing, suggestion
from macft.models.blocks import Block, Shapes
from macft.models.outputs import ModelOutput
from macft.models.spec import ModelSpec
from macft.recipe import Lora

# An adapter's tensor is named by its module, a dot, and one of these.
A = "lora_A.weight"
B = "lora_B.weight"
MAGNITUDE = "lora_magnitude_vector"
ROWS = "token_adapter.trainable_tokens_delta"  # Despite PEFT's name, these replace the tokens' rows.

Tensors = dict[str, np.ndarray]

_DROPOUT_KEY_RANGE = 1 << 32  # Dropout's keys and their products are 32-bit integers.


@dataclass(frozen=True)
class LazyTensor:
    """A float32 tensor of the base, which is read whenever NumPy asks for it and is never kept."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        return self.read()


@dataclass(frozen=True)
class Adapter:
    """The trained tensors of a model, and the scale of each LoRA update."""

    tensors: Tensors = field(default_factory=dict)
    """Each adapted module's `A` of (rank, inputs) and `B` of (outputs, rank), and a classifier head's layers.

    For experts, both matrices have a first axis of experts. DoRA adds a `MAGNITUDE` of (outputs,) to each module. With
    trained tokens, the embedding and an untied head have `ROWS` of (tokens, hidden_size).
    """
    scales: dict[str, float] = field(default_factory=dict)
    """The factor on each adapted module's `B @ A`."""
    fully_trained: frozenset[str] = frozenset()
    """In full tuning, the names of the tensors that take the place of the base's."""
    tokens: tuple[int, ...] = ()
    """The ids of the tokens whose `ROWS` it has."""
    output: ModelOutput = ModelOutput.LOG_PROBS
    """What the model computes with it, and so how `head` is applied."""
    output_scales: np.ndarray | None = None
    """(outputs,): powers of two, by which the head's last layer is divided on the device, and its outputs multiplied.

    The optimizer then works on weights of the usual size, whatever the units of the outputs. `tensors` and
    `state_dict("weights")` have the scales folded in, exactly, so every checkpoint gives those units as it is.
    """

    @property
    def head(self) -> Tensors:
        """The tensors of the classifier head, never of `lm_head`. It is empty for a language model."""
        return {
            name: values
            for name, values in self.tensors.items()
            if name not in self.fully_trained and not name.endswith((A, B, MAGNITUDE, ROWS))
        }

    @property
    def is_dora(self) -> bool:
        return any(name.endswith(MAGNITUDE) for name in self.tensors)

    @property
    def changes_blocks(self) -> bool:
        """Whether it has more than a head and tokens' rows."""
        return bool(self.scales or self.fully_trained)

    def fully_trains(self, block: Block) -> bool:
        """Tells whether this block is fully tuned."""
        return any(name.startswith(f"{block.prefix}.") for name in self.fully_trained)

    def rank(self, module: str) -> int:
        return self.tensors[f"{module}.{A}"].shape[-2]

    def adapts_experts(self, module: str) -> bool:
        return self.tensors[f"{module}.{A}"].ndim == 3

    def update(self, module: str, outputs: slice = slice(None)) -> np.ndarray:
        """Returns what LoRA adds to a module's weight, or to some of its outputs, as (..., outputs, inputs)."""
        lora_a = self.tensors[f"{module}.{A}"]
        lora_b = self.tensors[f"{module}.{B}"][..., outputs, :]
        scale = np.float32(self.scales[module])
        return (lora_b * scale) @ lora_a

    def with_head(self, head: Tensors, output: ModelOutput) -> "Adapter":
        """Returns the adapter with this head, which gives `output`, in the place of any that it has."""
        old_head = self.head
        other_tensors = {name: values for name, values in self.tensors.items() if name not in old_head}
        return replace(self, tensors=other_tensors | head, output=output)

    def without_block_changes(self) -> "Adapter":
        """Returns only the classifier head and the tokens' rows. Fully tuned blocks are dropped, as LoRA is."""
        rows = {name: values for name, values in self.tensors.items() if name.endswith(ROWS)}
        return Adapter(self.head | rows, tokens=self.tokens, output=self.output)

    def without_module(self, module: str) -> "Adapter":
        """Returns the adapter without its LoRA or DoRA on one module."""
        dropped = [f"{module}.{part}" for part in (A, B, MAGNITUDE)]
        tensors = {name: values for name, values in self.tensors.items() if name not in dropped}
        scales = {other: scale for other, scale in self.scales.items() if other != module}
        return replace(self, tensors=tensors, scales=scales)

    def on_tower(self, spec: ModelSpec) -> "Adapter":
        """Returns only the LoRA or DoRA on the vision tower and its projector."""
        vision = spec.vision
        if not vision:
            return Adapter()
        tensors = {name: values for name, values in self.tensors.items() if vision.holds(name)}
        return Adapter(tensors, {module: scale for module, scale in self.scales.items() if vision.holds(module)})

    def adapts_tower(self, spec: ModelSpec) -> bool:
        return bool(self.on_tower(spec).scales)

    def first_layer(self, spec: ModelSpec) -> int:
        """Returns the index of the lowest block that needs a gradient, or the number of blocks if none does."""
        if self.tokens or self.adapts_tower(spec):
            return 0
        first = spec.num_hidden_layers
        for name in (*self.scales, *self.fully_trained):
            index, _, _ = name.removeprefix(spec.layers_prefix).partition(".")
            first = min(first, int(index))
        return first


def adapted_modules(spec: ModelSpec, lora: Lora) -> Shapes:
    """Returns the modules that a recipe adapts, each with (outputs, inputs) or (num_experts, outputs, inputs)."""
    targets = _target_paths(spec, lora)
    if lora.experts and not any(block.experts for block in spec.blocks):
        raise MacftError("lora.experts: this model has no experts.")
    modules: Shapes = {}
    for index in chosen_layers(spec, lora):
        block = spec.blocks[index]
        shapes = {path: shape for path, shape in block.linears.items() if path in targets}
        if lora.experts:
            shapes |= block.fused_experts
        for path, shape in shapes.items():
            modules[f"{block.prefix}.{path}"] = shape
    if not modules:
        names = targets if lora.targets == "all" else lora.targets
        raise MacftError(f"lora.targets: the layers in lora.layers have no {listing(names)}.")
    if lora.vision:
        if not spec.vision:
            raise MacftError(f"lora.vision: this {spec.model_type} model has no vision tower that macft can run.")
        modules |= spec.tower_shapes.linears
    return modules


def _target_paths(spec: ModelSpec, lora: Lora) -> list[str]:
    """Returns the linear layers that `lora.targets` selects, by their names within a block."""
    paths = list(dict.fromkeys(path for block in spec.blocks for path in block.linears))
    if not paths:
        raise MacftError(f"This {spec.model_type} model has no linear layer that macft can adapt.")
    unadapted = set(spec.family.unadapted)
    if lora.targets == "all":
        return [path for path in paths if unadapted.isdisjoint(path.split("."))]

    selected = []
    for target in lora.targets:
        matches = [path for path in paths if path == target or path.endswith(f".{target}")]
        if not matches:
            names = list(dict.fromkeys(path.rpartition(".")[2] for path in paths))
            raise MacftError(
                f"lora.targets: this model has no {target}. It has {listing(names)}.{suggestion(target, names)}"
            )
        if target.endswith("out_proj") and "out_proj" in unadapted:
            raise MacftError(f"lora.targets: PEFT cannot load an adapter on the out_proj of {spec.model_type}.")
        selected += matches
    return selected


def chosen_layers(spec: ModelSpec, lora: Lora) -> list[int]:
    """Returns the indices of the blocks that `lora.layers` selects. A number selects that many from the end."""
    depth = spec.num_hidden_layers
    if lora.layers == "all":
        layers = list(range(depth))
    elif isinstance(lora.layers, list):
        layers = sorted(set(lora.layers))
    else:
        first = depth - lora.layers
        layers = list(range(max(first, -1), depth))  # One index below 0 is enough to be refused.
    if layers[0] < 0 or layers[-1] >= depth:
        raise MacftError(f"lora.layers cannot be {lora.layers}: this model has {depth} layers, numbered from 0.")
    return layers


def new_adapter(spec: ModelSpec, lora: Lora, seed: int) -> Adapter:
    """Initializes LoRA as PEFT does: A is uniform within 1/sqrt(inputs), and B is zero, so the model is unchanged."""
    tensors: Tensors = {}
    modules = adapted_modules(spec, lora)
    for module, (*experts, outputs, inputs) in modules.items():
        uniform = random_for(seed, module).random((*experts, lora.rank, inputs), np.float32)
        tensors[f"{module}.{A}"] = (2 * uniform - 1) * np.float32(inputs**-0.5)
        tensors[f"{module}.{B}"] = np.zeros((*experts, outputs, lora.rank), np.float32)
    return Adapter(tensors, dict.fromkeys(modules, lora.alpha / lora.rank))


def dropout_feature_keys(module: str, inputs: int) -> np.ndarray:
    """Returns an odd int32 for each input feature. Its product with a token's key decides whether it is dropped."""
    keys = random_for(0, module).integers(0, _DROPOUT_KEY_RANGE, inputs, np.uint32)
    return (keys | np.uint32(1)).view(np.int32)


def dropout_threshold(probability: float) -> int:
    """Returns the int32 below which a product of keys means that the feature is dropped."""
    return int((probability - 0.5) * _DROPOUT_KEY_RANGE)


def random_for(seed: int, name: str) -> np.random.Generator:
    """Returns a generator for one tensor or module, so that its values do not depend on which others there are."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])

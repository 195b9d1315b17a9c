"""Builds the adapter that a run starts from: a new one, or the one in `lora.init`, which then decides `lora.*`."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Literal

from macft.adapters.adapter import MAGNITUDE, Adapter, Tensors, adapted_modules, chosen_layers, new_adapter
from macft.adapters.classifier_head import head_layers, stored_head
from macft.adapters.methods import full_tuning_adapter, with_magnitudes
from macft.adapters.source import Source
from macft.errors import MacftError, listing
from macft.models.base import BaseModel
from macft.models.outputs import ModelOutput
from macft.models.spec import ModelSpec
from macft.models.weights.store import Weights
from macft.notices import notice, say
from macft.recipe import Lora, Recipe

_MAX_LABELS_LISTED = 6


def initial_adapter(recipe: Recipe, model: BaseModel, init: Source | None) -> Adapter:
    """Returns the tensors to train. It reads no base weights, so DoRA's new magnitudes have only their shapes."""
    if recipe.method == "full":
        return full_tuning_adapter(model, recipe.lora)
    adapter = init.adapter if init else new_adapter(model.spec, recipe.lora, recipe.seed)
    if not _adapts_blocks(adapter, model.spec):
        raise MacftError(f"lora.init: {recipe.lora.init} has no LoRA matrices on the model's blocks.")
    if recipe.method == "dora" and _adapts_experts(adapter):
        raise MacftError("lora.init adapts experts, which cannot have DoRA, as in PEFT.")
    if _changes_embedding_or_lm_head(model):
        notice("What lora.init changes in the embedding and the head is kept as it is, and is not trained further.")
    if recipe.method == "dora":
        return with_magnitudes(adapter, None)
    return adapter


def _changes_embedding_or_lm_head(model: BaseModel) -> bool:
    if not model.embedding_changes:
        return False
    changes = model.embedding_changes.matrix_changes
    return any(change.lora or change.weight is not None for change in changes)


def with_computed_magnitudes(adapter: Adapter, init: Source | None, weights: Weights) -> Adapter:
    """Computes DoRA's magnitudes from the base weights, apart from those that `lora.init` has trained."""
    trained_tensors = init.adapter.tensors if init else {}
    tensors = {}
    for name, tensor in adapter.tensors.items():
        is_placeholder = name.endswith(MAGNITUDE) and name not in trained_tensors
        if not is_placeholder:
            tensors[name] = tensor
    return with_magnitudes(replace(adapter, tensors=tensors), weights)


# The classifier head.


def existing_labels(model: BaseModel, init: Source | None) -> list[str] | None:
    """Returns the labels of the classifier head that `lora.init` has, or else of the one that the model has."""
    if init and init.metadata.labels:
        return init.metadata.labels
    return model.spec.stored_labels


def _existing_head(init: Source | None, weights: Weights, output: ModelOutput, label_count: int) -> Tensors:
    if init and init.output is output:
        return init.adapter.head
    return stored_head(weights, output, label_count)


def reusable_head(
    labels: list[str], output: ModelOutput, model: BaseModel, init: Source | None, weights: Weights
) -> Tensors:
    """Returns the tensors of an existing classifier head that training can start from.

    The output layer is among them only if it has the same labels. Its rows are then put in the order of `labels`.
    """
    old_labels = existing_labels(model, init) or []
    old_head = _existing_head(init, weights, output, len(old_labels))

    output_prefix = f"{head_layers(model.spec, output).output}."
    old_output = init.output if init and init.metadata.labels else model.spec.stored_head_output
    has_same_labels = old_output is output and set(old_labels) == set(labels)
    if has_same_labels and f"{output_prefix}weight" in old_head:
        say("Keeping the classifier head that the model has, since the labels match it.")
        rows = [old_labels.index(label) for label in labels]
        head = dict(old_head)
        for name in head:
            if name.startswith(output_prefix):
                head[name] = head[name][rows]
        return head

    if old_labels:
        shown_labels = listing(old_labels, _MAX_LABELS_LISTED)
        notice(f"The model's head is for other labels ({shown_labels}). It is replaced with a new one.")
    return {name: tensor for name, tensor in old_head.items() if not name.startswith(output_prefix)}


# The settings that `lora.init` decides.


@dataclass(frozen=True)
class LoraShape:
    """The `lora.*` settings that would give an adapter of the same shape as an existing one."""

    rank: int
    alpha: float
    layers: Literal["all"] | list[int]
    targets: Literal["all"] | list[str]
    experts: bool
    vision: bool

    def as_recipe_changes(self) -> dict[str, object]:
        return {f"lora.{key}": value for key, value in asdict(self).items()}


def lora_shape(adapter: Adapter, spec: ModelSpec) -> LoraShape:
    """Infers the settings of an adapter. If its modules differ in rank, the largest gives the rank and alpha."""
    layers = []
    linear_paths = []
    for index, block in enumerate(spec.blocks):
        paths = [path for path in block.linears | block.fused_experts if f"{block.prefix}.{path}" in adapter.scales]
        if paths:
            layers.append(index)
        linear_paths += [path for path in paths if path in block.linears]

    widest_module = max(adapter.scales, key=adapter.rank)
    rank = adapter.rank(widest_module)
    return LoraShape(
        rank=rank,
        alpha=adapter.scales[widest_module] * rank,
        layers="all" if len(layers) == spec.num_hidden_layers else layers,
        targets=_infer_targets(adapter, spec, layers, linear_paths),
        experts=_adapts_experts(adapter),
        vision=adapter.adapts_tower(spec),
    )


def _infer_targets(
    adapter: Adapter, spec: ModelSpec, layers: list[int], linear_paths: list[str]
) -> Literal["all"] | list[str]:
    """Returns the shortest `lora.targets` that selects the adapter's linear layers: `all`, names, or paths."""
    adapted = _adapted_linears(adapter, spec)
    if not adapted or adapted == adapted_modules(spec, Lora(layers=layers)).keys():
        return "all"
    names = list(dict.fromkeys(path.rpartition(".")[2] for path in linear_paths))
    try:
        selected = set(adapted_modules(spec, Lora(layers=layers, targets=names)))
    except MacftError:
        # Another tool may have adapted modules that macft would refuse as targets.
        selected = set()
    if selected == adapted:
        return names
    return list(dict.fromkeys(linear_paths))


def refuse_other_lora_shape(lora: Lora, init: Source) -> None:
    """Raises if the user has set a `lora.*` key to a value that the adapter in `lora.init` does not have."""
    adapter = init.adapter
    spec = init.model.spec
    if not _adapts_blocks(adapter, spec):
        return
    shape = lora_shape(adapter, spec)
    as_in_adapter = Lora.model_validate({"layers": shape.layers, "targets": shape.targets})
    explicit_keys = lora.model_fields_set

    if "rank" in explicit_keys and lora.rank != shape.rank:
        raise _shape_error("rank", lora.rank, shape.rank)
    if "alpha" in explicit_keys and not math.isclose(lora.alpha, shape.alpha, rel_tol=1e-6):
        raise _shape_error("alpha", lora.alpha, shape.alpha)
    if "layers" in explicit_keys and chosen_layers(spec, lora) != chosen_layers(spec, as_in_adapter):
        raise _shape_error("layers", lora.layers, shape.layers)
    if "targets" in explicit_keys and lora.targets != shape.targets:
        # Other words may still select the same modules.
        with_requested_targets = as_in_adapter.model_copy(update={"targets": lora.targets})
        if adapted_modules(spec, with_requested_targets).keys() != _adapted_linears(adapter, spec):
            raise _shape_error("targets", lora.targets, shape.targets)
    if "experts" in explicit_keys and lora.experts != shape.experts:
        raise _shape_error("experts", lora.experts, shape.experts)
    if "vision" in explicit_keys and lora.vision != shape.vision:
        raise _shape_error("vision", lora.vision, shape.vision)


def _shape_error(key: str, requested: object, actual: object) -> MacftError:
    actual_text = _as_on_command_line(actual)
    return MacftError(
        f"lora.{key} is {_as_on_command_line(requested)}, but the adapter in lora.init has {actual_text}, "
        f"and keeps its shape. Leave that out, or set lora.{key}={actual_text}. "
        "For another shape, export it with --to hf, and train a new adapter on that model."
    )


def _as_on_command_line(value: object) -> str:
    if isinstance(value, list):
        return "[" + ",".join(map(str, value)) + "]"
    if isinstance(value, float):
        return f"{value:g}"
    return str(value).lower()


def _adapts_blocks(adapter: Adapter, spec: ModelSpec) -> bool:
    return len(adapter.scales) > len(adapter.on_tower(spec).scales)


def _adapted_linears(adapter: Adapter, spec: ModelSpec) -> set[str]:
    """Returns the adapted linear layers of the text model."""
    in_text_model = adapter.scales.keys() - adapter.on_tower(spec).scales.keys()
    return {module for module in in_text_model if not adapter.adapts_experts(module)}


def _adapts_experts(adapter: Adapter) -> bool:
    return any(adapter.adapts_experts(module) for module in adapter.scales)

"""A classifier's head: its shapes, its first values, and the parts of it that come from the base."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from macft.adapters.adapter import MAGNITUDE, Adapter, Tensors, random_for
from macft.errors import MacftError, listing
from macft.models.base import BaseModel
from macft.models.blocks import Shapes
from macft.models.families.family import ClassifierHead
from macft.models.outputs import ModelOutput
from macft.models.spec import ACTIVATIONS, ModelSpec
from macft.models.weights.quantization import as_float32
from macft.models.weights.store import Weights

_ENCODER_INIT_STD = 0.02  # It is transformers' usual `initializer_range`.
# A decoder's hidden states are large and wide, so at the encoders' deviation its first guesses would be confident.
_DECODER_INIT_GAIN = 0.1


def head_layers(spec: ModelSpec, output: ModelOutput) -> ClassifierHead:
    """Returns the layers of the head that transformers gives this model for this output."""
    if output is not ModelOutput.TOKEN_LOGITS:
        return spec.family.head
    return replace(spec.family.token_head, has_bias=getattr(spec.full_config, "token_classification_bias", True))


def head_shapes(spec: ModelSpec, output: ModelOutput, label_count: int) -> Shapes:
    """Returns the shape of each tensor in the family's head, by its name."""
    head = head_layers(spec, output)
    hidden_size = spec.hidden_size
    shapes: Shapes = {f"{head.output}.weight": (label_count, hidden_size)}
    if head.has_bias:
        shapes[f"{head.output}.bias"] = (label_count,)
    if head.dense:
        shapes[f"{head.dense}.weight"] = (hidden_size, hidden_size)
        # Only ModernBERT's head has a norm, and its config says which biases there are.
        if not head.norm or spec.config.classifier_bias:
            shapes[f"{head.dense}.bias"] = (hidden_size,)
    if head.norm:
        shapes[f"{head.norm}.weight"] = (hidden_size,)
        if spec.config.norm_bias:
            shapes[f"{head.norm}.bias"] = (hidden_size,)
    return shapes


def head_activation(spec: ModelSpec, head: ClassifierHead) -> str:
    """Returns macft's name for the activation function after the head's dense layer."""
    name_or_key = head.activation or ""
    name = getattr(spec.config, name_or_key, name_or_key)
    if name not in ACTIVATIONS:
        raise MacftError(f"The activation {name} is not supported. These are: {listing(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def stored_head(weights: Weights, output: ModelOutput, label_count: int) -> Tensors:
    """Returns the parts of a head of this size that the checkpoint has."""
    head = {}
    for name, shape in head_shapes(weights.spec, output, label_count).items():
        if name in weights and weights.stored[name].shape == shape:
            head[name] = as_float32(weights.weight(name))
    return head


def new_head(spec: ModelSpec, output: ModelOutput, label_count: int, seed: int) -> Tensors:
    """Initializes a head: its matrices are normal, its norm's weight is one, and its biases are zero."""
    if spec.family.is_encoder:
        std = np.float32(_ENCODER_INIT_STD)
    else:
        std = np.float32(_DECODER_INIT_GAIN * spec.hidden_size**-0.5)
    head: Tensors = {}
    for name, shape in head_shapes(spec, output, label_count).items():
        if len(shape) == 2:
            head[name] = random_for(seed, name).standard_normal(shape, np.float32) * std
        elif name.endswith("weight"):
            head[name] = np.ones(shape, np.float32)
        else:
            head[name] = np.zeros(shape, np.float32)
    return head


def with_complete_head(
    adapter: Adapter, model: BaseModel, output: ModelOutput, label_count: int, folder: Path
) -> Adapter:
    """Returns an adapter that was read from `folder` with all of its head, as plain tensors.

    The head's frozen layers are taken from the base, and any LoRA on them is merged in.
    """
    layers = head_layers(model.spec, output)
    shapes = head_shapes(model.spec, output, label_count)
    head = adapter.head
    if not shapes.keys() <= head.keys():
        from_base = stored_head(model.weights(), output, label_count)
        if adapter.changes_blocks:
            # The base's output layer was trained for other hidden states, so it cannot stand in for the adapter's.
            from_base = {name: values for name, values in from_base.items() if not name.startswith(f"{layers.output}.")}
        head = from_base | head
    for name, shape in shapes.items():
        if name not in head or head[name].shape != shape:
            raise MacftError(f"{folder} lacks its classifier head for {label_count} labels ({name}).")

    if layers.dense and layers.dense in adapter.scales:
        merged = head[f"{layers.dense}.weight"] + adapter.update(layers.dense)
        magnitude = adapter.tensors.get(f"{layers.dense}.{MAGNITUDE}")
        if magnitude is not None:
            merged *= (magnitude / np.linalg.norm(merged, axis=1))[:, None]
        head[f"{layers.dense}.weight"] = merged
        adapter = adapter.without_module(layers.dense)
    return adapter.with_head(head, output)

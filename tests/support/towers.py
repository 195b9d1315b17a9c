"""Running macft's vision towers, and transformers' and PEFT's as their reference."""

import shutil
from dataclasses import replace

import numpy as np
import torch
import transformers

from macft.adapters.adapter import MAGNITUDE, Adapter, B, new_adapter
from macft.adapters.methods import with_magnitudes
from macft.backends.choice import choose_device
from macft.data.images.reader import ImageReader
from macft.models.base import open_model
from macft.models.weights.tensor_files import read_tensors, write_tensors
from macft.recipe import Lora, Machine
from macft.runtime.image_features import ImageEncoder
from tests.support.tiny_vision import picture

RANK = 4
ALPHA = 12


def records(folder, count=2):
    """Returns images of different sizes, as the model in the folder reads them."""
    reader = ImageReader(open_model(str(folder)))
    sizes = [(40, 24), (20, 52), (32, 32)]
    return [reader.read(picture(seed, *sizes[seed % len(sizes)]), None) for seed in range(count)]


def encoder(folder, machine, adapter=None, **changes):
    """`changes` are to the device."""
    model = open_model(str(folder))
    device = replace(choose_device(Machine(**machine)), **changes).suited_to(model.spec)
    return ImageEncoder(model.weights(), adapter or Adapter(), device)


def random_adapter(folder, dora=False):
    """Returns an adapter on the tower and the projector only, none of whose tensors is as it would start."""
    model = open_model(str(folder))
    adapter = new_adapter(model.spec, Lora(rank=RANK, alpha=ALPHA, vision=True), seed=0).on_tower(model.spec)
    if dora:
        adapter = with_magnitudes(adapter, model.weights())
    rng = np.random.default_rng(0)
    for name, values in adapter.tensors.items():
        if name.endswith((B, MAGNITUDE)):
            values += rng.normal(0, 0.05, values.shape).astype(np.float32)
    return adapter


def with_tensors(folder, target, change):
    """Copies a model, with the tensors that `change` makes of its own."""
    shutil.copytree(folder, target)
    write_tensors(target / "model.safetensors", change(read_tensors(folder / "model.safetensors")))
    return target


def reference_model(folder, adapter=None):
    """Returns transformers' whole model in float32, with PEFT's layers in it if there is an adapter."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    if adapter:
        import peft

        config = peft.LoraConfig(
            r=RANK, lora_alpha=ALPHA, target_modules=list(adapter.scales), use_dora=adapter.is_dora
        )
        peft.inject_adapter_in_model(config, model)
        for name, parameter in trained_parameters(model).items():
            parameter.data = torch.from_numpy(adapter.tensors[name].copy())
    return model


def trained_parameters(model):
    """Returns PEFT's parameters, under the names that it saves them by."""
    parameters = {}
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameters[name.replace(".default", "").replace(f"{MAGNITUDE}.weight", MAGNITUDE)] = parameter
    return parameters


def reference_features(model, image):
    """Returns what transformers puts into the text model for an image, in the shape of macft's features."""
    names = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids")
    inputs = {name: torch.from_numpy(values) for name, values in image.pixel_inputs().items() if name in names}
    output = model.model.get_image_features(**inputs, return_dict=True)
    layers = [output.pooler_output, *output.get("deepstack_features", ())]
    return torch.stack([torch.cat(list(layer)).reshape(image.token_count, -1) for layer in layers], dim=1)

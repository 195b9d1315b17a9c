"""Decides whether an export has the model's vision tower, and parts the tower's LoRA from the text model's."""

from macft.adapters.adapter import Adapter
from macft.adapters.source import Source
from macft.errors import MacftError
from macft.models.configs import setting
from macft.models.outputs import ModelOutput
from macft.models.spec import ModelSpec
from macft.models.vision.processor_files import has_image_settings, limits_area_only
from macft.notices import notice


def can_read_images(source: Source) -> bool:
    """Tells whether the source has a tower, and the settings by which images are prepared for it."""
    if adapted_tower_modules(source):
        return True
    if not source.model.spec.vision or not has_image_settings(source.model.files.folder):
        return False
    weights = source.model.weights()
    return all(name in weights for name in weights.spec.tower_shapes.tensors)


def is_for_images(source: Source) -> bool:
    """Tells whether the source is likely to be shown images. A model that macft has tuned on text alone is not."""
    if source.output not in (ModelOutput.LOG_PROBS, ModelOutput.SEQUENCE_LOGITS):
        return False
    is_tuned_on_text = bool(source.metadata.recipe) and not source.metadata.has_images
    if is_tuned_on_text and not adapted_tower_modules(source):
        return False
    return can_read_images(source)


def say_if_image_size_is_lost(source: Source) -> None:
    """Tells the user if the export's processor cannot limit an image's longest side, as the run did."""
    vision = source.model.spec.vision
    size = source.metadata.image_size
    if vision and size and limits_area_only(vision):
        notice(
            f"This run's images were at most {size} pixels on their longest side. Other libraries can limit only this "
            "model's pixels in all, so they may show it larger images than it was tuned on."
        )


def check_per_layer_inputs(spec: ModelSpec, library_name: str) -> None:
    """Refuses a Gemma 4 whose per-layer inputs at an image are not token 0's, which mlx-vlm and llama.cpp take."""
    if setting(spec.config, "hidden_size_per_layer_input") and spec.config.pad_token_id:
        raise MacftError(f"{library_name} would ignore this model's pad_token_id, and misread images. Export to hf.")


def adapted_tower_modules(source: Source) -> list[str]:
    """Returns the modules of the tower and the projector that have LoRA."""
    return list(source.adapter.on_tower(source.model.spec).scales)


def without_tower_lora(source: Source) -> Adapter:
    """Returns the source's adapter, without what it changes in the tower."""
    adapter = source.adapter
    for module in adapted_tower_modules(source):
        adapter = adapter.without_module(module)
    return adapter

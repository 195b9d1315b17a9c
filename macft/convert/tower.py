"""Decides whether an export has the model's vision tower, and parts the tower's LoRA from the text model's."""

from macft.adapters.adapter import Adapter
from macft.adapters.source import Source
from macft.models.vision.processor_files import has_image_settings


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
    is_tuned_on_text = bool(source.metadata.recipe) and not source.metadata.has_images
    if is_tuned_on_text and not adapted_tower_modules(source):
        return False
    return can_read_images(source)


def adapted_tower_modules(source: Source) -> list[str]:
    """Returns the modules of the tower and the projector that have LoRA."""
    return list(source.adapter.on_tower(source.model.spec).scales)


def without_tower_lora(source: Source) -> Adapter:
    """Returns the source's adapter, without what it changes in the tower."""
    adapter = source.adapter
    for module in adapted_tower_modules(source):
        adapter = adapter.without_module(module)
    return adapter

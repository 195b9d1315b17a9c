"""The files from which transformers and mlx-vlm build a model's processor, with a run's `data.image_size` in them."""

import math
from pathlib import Path

from macft.files import read_json, write_json
from macft.json_types import JsonObject
from macft.models.vision.facts import Vision

_IMAGE_CONFIG = "preprocessor_config.json"
_PROCESSOR_CONFIG = "processor_config.json"
_IMAGE_SECTION = "image_processor"  # transformers 5 saves the image settings under this key of the processor's config.
PROCESSOR_FILES = (_IMAGE_CONFIG, _PROCESSOR_CONFIG, "video_preprocessor_config.json")

_GEMMA4_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # Its processor takes no others.
_GEMMA4_DEFAULT_BUDGET = 280


def has_image_settings(folder: Path) -> bool:
    """Tells whether a model's folder says how its images are prepared."""
    if (folder / _IMAGE_CONFIG).is_file():
        return True
    return (folder / _PROCESSOR_CONFIG).is_file() and _IMAGE_SECTION in read_json(folder / _PROCESSOR_CONFIG)


def write_processor_files(base_folder: Path, folder: Path, vision: Vision, image_size: int | None) -> None:
    """Copies the processor's files that the base has. The chat template is left to the tokenizer's files."""
    for name in PROCESSOR_FILES:
        if not (base_folder / name).is_file():
            continue
        config = read_json(base_folder / name)
        for key in ("auto_map", "chat_template"):
            config.pop(key, None)
        if name == _IMAGE_CONFIG:
            config = with_image_size(config, vision, image_size)
        elif _IMAGE_SECTION in config:
            config[_IMAGE_SECTION] = with_image_size(config[_IMAGE_SECTION], vision, image_size)
        write_json(folder / name, config)


def with_image_size(settings: JsonObject, vision: Vision, image_size: int | None) -> JsonObject:
    """Returns an image processor's settings, changed to come as near to a limit on the longest side as they can."""
    if not image_size:
        return settings
    token_side = vision.patch_size * vision.merge_size
    max_tokens = (image_size // token_side) ** 2
    if vision.kind == "idefics3":
        return settings | {"do_resize": True, "size": {"longest_edge": image_size}}
    if vision.kind == "qwen":
        return _with_max_pixels(settings, max_tokens * token_side**2)
    if vision.kind == "gemma4":
        budget = settings.get("max_soft_tokens") or _GEMMA4_DEFAULT_BUDGET
        large_enough = [other for other in _GEMMA4_TOKEN_BUDGETS if other >= max_tokens]
        return settings | {"max_soft_tokens": min([budget, *large_enough])}
    return settings


def limits_area_only(vision: Vision) -> bool:
    """Tells whether the processor limits an image's area, where `data.image_size` limits its longest side."""
    return vision.kind in ("qwen", "gemma4")


def _with_max_pixels(settings: JsonObject, limit: int) -> JsonObject:
    """Qwen's `size` holds counts of pixels, despite its keys. `min_pixels` and `max_pixels` win over it."""
    size = settings.get("size") or {}
    max_pixels = min(settings.get("max_pixels") or size.get("longest_edge") or math.inf, limit)
    min_pixels = min(settings.get("min_pixels") or size.get("shortest_edge") or 1, max_pixels)
    return settings | {
        "size": {"shortest_edge": min_pixels, "longest_edge": max_pixels},
        "min_pixels": min_pixels,
        "max_pixels": max_pixels,
    }

"""Recognises the values by which rows name their images, without reading any."""

import base64
import binascii
import os
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeGuard

from macft.data.images.files import ImageFile, has_image_signature

if TYPE_CHECKING:
    from PIL.Image import Image

SOURCE_KEYS = ("bytes", "base64", "data", "image", "image_url", "source", "path", "url", "file")
"""The keys under which an object holds an image. Embedded content comes first, since a path beside it is its name."""

_IMAGE_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|hei[cf]|avif|p[bgp]m)\s*$", re.IGNORECASE)
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_MAX_PATH_CHARACTERS = 4096
_BASE64_START = 32  # These characters hold any signature, and a file's name seldom has so many without a dot.


def unwrapped(reference: object) -> object:
    """Returns what an object such as `{"url": ...}` or `{"bytes": ..., "path": ...}` holds. Others pass through."""
    while isinstance(reference, Mapping):
        values = [reference[key] for key in SOURCE_KEYS if not is_blank(reference.get(key))]
        if not values:
            break
        reference = values[0]
    return reference


def is_blank(value: object) -> bool:
    """Tells whether a value is None, NaN, or a blank text or empty bytes."""
    if isinstance(value, str | bytes):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value)


def is_picture(value: object) -> "TypeGuard[Image]":
    """Tells whether a value is one of Pillow's images. It cannot be one unless Pillow has been imported."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def is_url(value: object) -> bool:
    return isinstance(value, str) and bool(_URL.match(value.lstrip()))


def is_data_url(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and value[:11].lower() == "data:image/"


def is_base64_image(text: str) -> bool:
    if len(text) < _BASE64_START:
        return False
    try:
        return has_image_signature(base64.b64decode(text[:_BASE64_START], altchars=b"-_", validate=True))
    except (binascii.Error, ValueError):
        return False


def is_embedded(value: object) -> bool:
    """Tells whether a value is an image itself, and not the name of one."""
    if isinstance(value, str):
        return is_data_url(value) or is_base64_image(value)
    if isinstance(value, bytes):
        return has_image_signature(value)
    return isinstance(value, ImageFile) or is_picture(value)


def has_image_suffix(value: object) -> bool:
    if not isinstance(value, str | os.PathLike):
        return False
    text = os.fspath(value)
    return len(text) <= _MAX_PATH_CHARACTERS and bool(_IMAGE_SUFFIX.search(text))

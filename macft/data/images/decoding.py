"""Decodes an image file to the upright RGB picture that a viewer would show."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from macft.data.images.files import BadImage, is_heif
from macft.errors import first_line

MAX_IMAGE_PIXELS = 80_000_000

# Pillow has other decoders too, of which one runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_FORMAT_NAMES = "JPEG, PNG, HEIC, WebP, AVIF, GIF, BMP or TIFF"
# In these, a further frame is more of the content. In a photo, it is a preview or a depth map.
_FORMATS_WITH_PAGES = ("TIFF", "GIF", "PNG", "WEBP")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
_THUMBNAIL_SIDE = 192


class ImageInfo(NamedTuple):
    """What is known of a sound image without keeping its pixels. The sides are those of the upright picture."""

    height: int
    width: int
    has_more_frames: bool


def inspect(name: str, content: bytes) -> ImageInfo:
    """Decodes an image to its end, since only that shows whether it was cut short, and returns its size."""
    with _opened(name, content) as image:
        has_more_frames = image.format in _FORMATS_WITH_PAGES and getattr(image, "is_animated", False)
        if image.format in ("JPEG", "MPO"):
            width, height = image.size
            image.draft(None, (1, 1))  # All its data is read even at an eighth of the size, which is far quicker.
            image.load()
        else:
            image.load()
            width, height = image.size
        if _orientation(image) in _SIDEWAYS_ORIENTATIONS:
            return ImageInfo(width, height, has_more_frames)
        return ImageInfo(height, width, has_more_frames)


def pixel_count(name: str, content: bytes) -> int:
    """Returns the number of pixels that an image's header declares, and decodes none."""
    with _opened(name, content) as image:
        return image.width * image.height


def decode(name: str, content: bytes) -> Image.Image:
    with _opened(name, content) as image:
        return _upright_rgb(image)


def encode(name: str, picture: Image.Image | np.ndarray) -> bytes:
    """Writes pixels that were given in Python as a PNG file, which keeps them exactly."""
    with _failures_named(name):
        if isinstance(picture, np.ndarray):
            picture = Image.fromarray(picture)
        _check_pixel_count(name, picture)
        buffer = io.BytesIO()
        _upright_rgb(picture).save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()


def thumbnail_url(name: str, content: bytes) -> str:
    """Returns a small copy as a data URL, for a page that must stand alone."""
    with _opened(name, content) as image:
        image.draft(None, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        picture = _upright_rgb(image)
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    picture.info.clear()  # A report gets passed around, and a photo's metadata may say where it was taken.
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


@contextmanager
def _opened(name: str, content: bytes) -> Iterator[Image.Image]:
    """Reads only the header, and refuses an image that is too large before any of it is decoded."""
    image: Image.Image
    with _failures_named(name):
        if is_heif(content):
            image = _open_heif(name, content)
        else:
            Image.init()
            image = Image.open(io.BytesIO(content), formats=[kind for kind in _FORMATS if kind in Image.OPEN])
        _check_pixel_count(name, image)
        yield image


def _open_heif(name: str, content: bytes) -> Image.Image:
    """Uses the class directly, since registering it would change what Pillow opens for the whole program."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError:  # It may have been removed, for the licence of its wheels.
        raise BadImage(f"the image {name} is a HEIC file. Save it as JPEG, or run: pip install pillow-heif") from None
    return HeifImageFile(io.BytesIO(content))


@contextmanager
def _failures_named(name: str) -> Iterator[None]:
    try:
        yield
    except (BadImage, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels_error(name) from None
    except UnidentifiedImageError:
        raise BadImage(f"{name} is not an image in a format that macft reads: {_FORMAT_NAMES}") from None
    except Exception as error:
        # On a damaged file, Pillow's decoders raise almost any type, from SyntaxError to struct.error.
        raise BadImage(f"the image {name} is damaged: {first_line(error).rstrip('.')}") from error


def _check_pixel_count(name: str, image: Image.Image) -> None:
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise _too_many_pixels_error(name)


def _too_many_pixels_error(name: str) -> BadImage:
    return BadImage(f"the image {name} is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Save a smaller copy")


def _orientation(image: Image.Image) -> object:
    """Returns the EXIF orientation. Ask once the image is loaded, since some decoders apply it and drop the tag."""
    return image.getexif().get(ExifTags.Base.Orientation)


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    orientation = _orientation(image)
    if isinstance(orientation, int) and orientation in _TRANSPOSE_BY_ORIENTATION:
        image = image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    if image.mode.startswith(("I", "F")):
        image = _with_eight_bits(image)
    if image.has_transparency_data:
        # Dropping the alpha channel would show whatever lies under it, which often hides black ink on black.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _with_eight_bits(image: Image.Image) -> Image.Image:
    """Scales grey values of 16 or 32 bits, which Pillow would clip at 255. Those of 32 bits have no fixed range."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    brightest = float(values.max())
    white = max(brightest, 65535)
    if not image.mode.startswith("I;16") and brightest <= 255:
        white = 1 if image.mode == "F" and brightest <= 1 else 255
    return Image.fromarray(np.rint(values.clip(0) * (255 / white)).astype(np.uint8))

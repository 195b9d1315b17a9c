"""Each family's image preprocessing, and the placeholder tokens that stand for an image in a prompt.

Pixels come from transformers' PIL image processors, which need no torch. Its whole processors do, so the text that
they put in an image's place is written here. An image's tokens follow from its size alone, so reading a data set
preprocesses nothing.
"""

import hashlib
import json
import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from macft.data.images.decoding import decode
from macft.data.images.files import BadImage, ImageFile
from macft.data.images.record import MAX_IMAGE_TOKENS, ImageRecord, PixelInputs
from macft.errors import MacftError, first_line
from macft.files import read_json
from macft.json_types import JsonObject
from macft.models.base import BaseModel
from macft.notices import notice

if TYPE_CHECKING:
    from transformers.image_processing_backends import PilBackend

_CLASS_NAME_KEYS = ("image_processor_type", "processor_class", "feature_extractor_type", "auto_map")
_MAX_TILES_PER_SIDE = 6  # The tokenizers have a marker for each tile of a grid of this size.


class Layout(NamedTuple):
    """The tokens of an image."""

    grid: tuple[int, int]
    """The rows and columns of its tokens, or of one tile's."""
    tiles: tuple[int, int] = (0, 0)
    """The rows and columns of the tiles that come before the whole picture, if it is split."""

    @property
    def token_count(self) -> int:
        return math.prod(self.grid) * (math.prod(self.tiles) + 1)


@dataclass(frozen=True)
class ImageProcessor(ABC):
    """One model's way with images. Its fields are JSON values, so it can be stored beside the images that it read."""

    settings: JsonObject
    """The model's preprocessor_config.json."""
    image_size: int | None
    """The value of `data.image_size`, with None for `auto`."""
    token_side: int
    """The side, in pixels, of the square that one token stands for."""
    token_id: int
    token: str
    """The placeholder token, which takes one row of an image's features."""
    start: str
    end: str
    """The markers before and after an image's placeholder tokens."""

    kind: ClassVar[str]
    """The `kind` of the models' `spec.vision`."""
    library_class: ClassVar[tuple[str, str]]
    """The model folder in transformers that has the image processor, and the name of its class."""
    boundary_keys: ClassVar[tuple[str, str] | None]
    """The keys of config.json that have the ids of `start` and `end`."""

    @property
    def marker(self) -> str:
        """What the model's chat template writes where an image's `text` belongs."""
        return self.token

    def framed(self, text: str) -> str:
        """Adds to an image's text whatever the model's chat template would write around it."""
        return text

    def record(self, file: ImageFile, height: int, width: int) -> ImageRecord:
        """Describes an image that has this size once it is upright."""
        try:
            layout = self.layout(height, width)
        except ValueError as error:
            raise BadImage(f"this model cannot read the image {file.name}: {first_line(error)}") from None
        if layout.token_count > MAX_IMAGE_TOKENS:
            raise BadImage(f"the image {file.name} would take over {MAX_IMAGE_TOKENS:,} tokens. Set data.image_size")
        return ImageRecord(
            digest=hashlib.sha256((self._fingerprint + file.checksum).encode()).hexdigest(),
            token_count=layout.token_count,
            grid=layout.grid,
            pixel_inputs=partial(self._pixel_inputs, file, (height, width)),
            name=file.name,
            file=file,
            size=(height, width),
            processor=self,
        )

    def text(self, image: ImageRecord) -> str:
        """Returns what takes the place of an image's `marker`, as in transformers' processor."""
        return self.token * image.token_count

    def as_json(self) -> JsonObject:
        return {"kind": self.kind, **asdict(self)}

    def check_image_size(self) -> None:
        """Refuses a `data.image_size` that the model cannot honour."""
        if self.image_size and self.image_size < self.token_side:
            raise MacftError(f"data.image_size must be at least {self.token_side} for this model, which is one token.")

    @abstractmethod
    def layout(self, height: int, width: int) -> Layout:
        """Works out the tokens of an image of this size."""

    @abstractmethod
    def preprocess(self, picture: Image.Image) -> PixelInputs:
        """Returns the tower's inputs for an upright RGB picture."""

    @cached_property
    def library(self) -> "PilBackend":
        """transformers' image processor."""
        folder, class_name = self.library_class
        module = import_module(f"transformers.models.{folder}.image_processing_pil_{folder}")
        settings = json.loads(json.dumps(self.settings))  # The library changes what it is given.
        return getattr(module, class_name)(**settings)

    def _run_library(self, picture: Image.Image, **overrides: object) -> PixelInputs:
        outputs = self.library(images=[picture], return_tensors="np", **overrides)
        return {name: np.asarray(values) for name, values in outputs.items()}

    def _pixel_inputs(self, file: ImageFile, size: tuple[int, int]) -> PixelInputs:
        try:
            picture = decode(file.name, file.read())
        except BadImage as problem:
            raise MacftError(f"Cannot go on: {problem}.") from None
        if (picture.height, picture.width) != size:
            raise MacftError(f"The image {file.name} is not of the size that its header gives. Save it again.")
        return self.preprocess(picture)

    @cached_property
    def _fingerprint(self) -> str:
        return json.dumps([self.kind, self.settings, self.image_size], sort_keys=True)


class Idefics3Processor(ImageProcessor):
    """Cuts an image into square tiles, and adds the whole picture as one more."""

    kind = "idefics3"
    library_class = ("idefics3", "Idefics3ImageProcessorPil")
    boundary_keys = None

    def check_image_size(self) -> None:
        super().check_image_size()
        largest = _MAX_TILES_PER_SIDE * self._tile_side
        if self.image_size and self.image_size > largest:
            raise MacftError(f"data.image_size can be at most {largest} for this model.")

    def layout(self, height: int, width: int) -> Layout:
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        tile = self._tile_side
        grid = (tile // self.token_side, tile // self.token_side)
        if not self.library.do_image_splitting:
            return Layout(grid)
        if self.image_size or self.library.do_resize:
            longest_edge = self.image_size or self.library.size.longest_edge
            height, width = get_resize_output_image_size(np.empty((0, height, width)), longest_edge)

        # The longer side grows to whole tiles, the other follows it, and then that grows to whole tiles too.
        aspect_ratio = width / height
        if width >= height:
            columns = math.ceil(width / tile)
            rows = math.ceil(int(columns * tile / aspect_ratio) / tile)
        else:
            rows = math.ceil(height / tile)
            columns = math.ceil(int(rows * tile * aspect_ratio) / tile)
        if not rows or not columns:
            raise ValueError("it is too narrow")
        if rows == columns == 1:
            return Layout(grid)
        return Layout(grid, (rows, columns))

    def text(self, image: ImageRecord) -> str:
        layout = self.layout(*image.size)
        return _tiled_text(self.token * math.prod(layout.grid), self.start, *layout.tiles)

    def preprocess(self, picture: Image.Image) -> PixelInputs:
        if self.image_size:
            return self._run_library(picture, do_resize=True, size={"longest_edge": self.image_size})
        return self._run_library(picture)

    @property
    def _tile_side(self) -> int:
        return int(self.library.max_image_size["longest_edge"])


class _NativeSizeProcessor(ImageProcessor):
    """Keeps an image's shape, with each side resized to a whole number of tokens."""

    def layout(self, height: int, width: int) -> Layout:
        height, width = self._limited_size(height, width) or self._library_size(height, width)
        return Layout((height // self.token_side, width // self.token_side))

    def preprocess(self, picture: Image.Image) -> PixelInputs:
        size = self._limited_size(picture.height, picture.width)
        if size is None:
            return self._run_library(picture)
        height, width = size
        return self._run_library(picture.resize((width, height), self.library.resample), do_resize=False)

    @abstractmethod
    def _library_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the height and the width to which transformers resizes an image."""

    def _limited_size(self, height: int, width: int) -> tuple[int, int] | None:
        """Returns the size that `data.image_size` calls for, or None if transformers' is within it anyway."""
        if not self.image_size or max(self._library_size(height, width)) <= self.image_size:
            return None
        tokens_per_pixel = self.image_size // self.token_side / max(height, width)
        rows = max(1, round(height * tokens_per_pixel))
        columns = max(1, round(width * tokens_per_pixel))
        return rows * self.token_side, columns * self.token_side


class QwenProcessor(_NativeSizeProcessor):
    """Qwen3-VL's and Qwen3.5's. Their chat templates write the markers around an image."""

    kind = "qwen"
    library_class = ("qwen2_vl", "Qwen2VLImageProcessorPil")
    boundary_keys = ("vision_start_token_id", "vision_end_token_id")

    def framed(self, text: str) -> str:
        return self.start + text + self.end

    def _library_size(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        pixel_counts = self.library.size
        return smart_resize(height, width, self.token_side, pixel_counts.shortest_edge, pixel_counts.longest_edge)


class Gemma4Processor(_NativeSizeProcessor):
    """Scales every image, up or down, to about the same number of tokens."""

    kind = "gemma4"
    library_class = ("gemma4", "Gemma4ImageProcessorPil")
    boundary_keys = ("boi_token_id", "eoi_token_id")

    def text(self, image: ImageRecord) -> str:
        return self.start + super().text(image) + self.end

    def _library_size(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        return get_aspect_ratio_preserving_size(
            height, width, self.library.patch_size, self._max_patches, self.library.pooling_kernel_size
        )

    def _limited_size(self, height: int, width: int) -> tuple[int, int] | None:
        size = super()._limited_size(height, width)
        # Rounding the shorter side up must not take the image past the number of patches that it is padded to.
        if size and math.prod(size) > self._max_patches * self.library.patch_size**2:
            library_height, library_width = self._library_size(height, width)
            return min(size[0], library_height), min(size[1], library_width)
        return size

    @property
    def _max_patches(self) -> int:
        return int(self.library.max_soft_tokens * self.library.pooling_kernel_size**2)


class Gemma3Processor(ImageProcessor):
    """Stretches every image to one square. Like transformers' processor, it leaves pan and scan off."""

    kind = "gemma3"
    library_class = ("gemma3", "Gemma3ImageProcessorPil")
    boundary_keys = ("boi_token_id", "eoi_token_id")

    @property
    def marker(self) -> str:
        return self.start

    def check_image_size(self) -> None:
        side = self.library.size.height
        if self.image_size not in (None, side):
            notice(f"data.image_size is not used, since this model reads every image at {side} by {side} pixels.")

    def layout(self, height: int, width: int) -> Layout:
        size = self.library.size
        return Layout((size.height // self.token_side, size.width // self.token_side))

    def text(self, image: ImageRecord) -> str:
        return f"\n\n{self.start}{super().text(image)}{self.end}\n\n"

    def preprocess(self, picture: Image.Image) -> PixelInputs:
        return {"pixel_values": self._run_library(picture, do_pan_and_scan=False)["pixel_values"]}


_PROCESSORS: dict[str, type[ImageProcessor]] = {
    processor.kind: processor for processor in (Idefics3Processor, QwenProcessor, Gemma3Processor, Gemma4Processor)
}


def open_processor(model: BaseModel, image_size: int | str = "auto") -> ImageProcessor:
    """Returns the processor of a model that has a `spec.vision`. `image_size` is `data.image_size`."""
    vision = model.spec.vision
    assert vision is not None
    processor_type = _PROCESSORS[vision.kind]
    tokenizer = model.tokenizer
    start = end = "<fake_token_around_image>"
    if processor_type.boundary_keys:
        token_ids = [getattr(model.spec.full_config, key) for key in processor_type.boundary_keys]
        start, end = [tokenizer.decode([token_id]) for token_id in token_ids]
    token = tokenizer.decode([vision.image_token_id])
    if tokenizer.encode([token * 2]) != [[vision.image_token_id] * 2]:
        raise MacftError(f"The tokenizer of {model.name} has no token for images, so the model cannot be shown any.")

    processor = processor_type(
        settings=_read_settings(model.files.folder, model.name),
        image_size=None if isinstance(image_size, str) else image_size,
        token_side=vision.patch_size * vision.merge_size,
        token_id=vision.image_token_id,
        token=token,
        start=start,
        end=end,
    )
    try:
        processor.check_image_size()
        processor.layout(1, 1)
    except (ValueError, TypeError, KeyError) as error:
        raise MacftError(f"Cannot use the image settings of {model.name}: {first_line(error)}") from error
    return processor


def processor_from_json(fields: JsonObject) -> ImageProcessor:
    """Rebuilds a processor from its `as_json`."""
    fields = dict(fields)
    return _PROCESSORS[fields.pop("kind")](**fields)


def _read_settings(folder: Path, model_name: str) -> JsonObject:
    """transformers 5 saves the settings inside processor_config.json, and reads those first."""
    settings = None
    if (folder / "processor_config.json").is_file():
        settings = read_json(folder / "processor_config.json").get("image_processor")
    if settings is None and (folder / "preprocessor_config.json").is_file():
        settings = read_json(folder / "preprocessor_config.json")
    if not isinstance(settings, dict):
        raise MacftError(
            f"{model_name} has no preprocessor_config.json, which says how its images are prepared. Copy that file "
            "from the model that it was made from."
        )
    return {key: value for key, value in settings.items() if key not in _CLASS_NAME_KEYS and value is not None}


@lru_cache(64)
def _tiled_text(tile: str, boundary: str, rows: int, columns: int) -> str:
    text = ""
    for row in range(1, rows + 1):
        for column in range(1, columns + 1):
            text += f"{boundary}<row_{row}_col_{column}>{tile}"
        text += "\n"
    if text:
        text += "\n"
    return f"{text}{boundary}<global-img>{tile}{boundary}"

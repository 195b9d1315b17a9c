"""Tokenizes a text with its images for a model that judges it, as a classifier does. No chat template is applied."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from macft.data.images.files import BadImage
from macft.data.images.reader import ImageReader
from macft.data.images.record import ImageRecord
from macft.data.reading.image_columns import IMAGE_TAG, check_image_count, folder_of, row_images
from macft.data.reading.rows import BadRow, Row, SkipRow, as_text
from macft.models.tokenization.tokenizer import as_plain_text


@dataclass(frozen=True)
class TextWithImages:
    """A text, which may be empty, and at least one image."""

    text: str
    images: tuple[ImageRecord, ...]
    ids: list[int]
    """The tokens of both, without those that the tokenizer puts around every text."""

    def __str__(self) -> str:
        names = [image.short_name for image in self.images]
        return " ".join([f"[{', '.join(names)}]", self.text]).strip()


def read_text_with_images(row: Row, text_column: str, reader: ImageReader, max_length: int) -> TextWithImages | None:
    """Reads a row's input, or returns None if it has no image. `text_column` may be the image column itself."""
    references = row_images(row)
    text = "" if row.is_image_column(text_column) else as_text(row.cell(text_column), "text")
    if not references and IMAGE_TAG not in text:
        return None
    return join_text_and_images(text, references, folder_of(row), reader, max_length)


def join_text_and_images(
    text: str, references: Sequence[object], folder: Path | None, reader: ImageReader, max_length: int
) -> TextWithImages:
    """Puts the images at the text's `<image>` tags, or else before it. Truncating the result can cut only text."""
    if IMAGE_TAG in text:
        check_image_count(text.count(IMAGE_TAG), f"{IMAGE_TAG} tag", references)
    try:
        images = reader.read_all(references, folder)
    except BadImage as problem:
        raise BadRow(str(problem)) from None
    processor = reader.processor
    pieces = text.split(IMAGE_TAG) if IMAGE_TAG in text else [""] * len(images) + [text]
    pieces = [piece.replace(processor.token, as_plain_text(processor.token)) for piece in pieces]
    up_to_last_image = ""
    for piece, image in zip(pieces, images):
        up_to_last_image += piece + processor.framed(processor.text(image))

    tokenizer = reader.model.tokenizer
    needed_ids, ids = tokenizer.encode_marked([up_to_last_image, up_to_last_image + pieces[-1]])
    if len(needed_ids) + sum(map(len, tokenizer.special_prefix_and_suffix)) > max_length:
        raise SkipRow(
            f"its images end past the limit of {max_length:,} tokens. Raise data.max_length, or lower data.image_size"
        )
    return TextWithImages(text, tuple(images), ids)

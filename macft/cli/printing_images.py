"""Words for the images in what `macft data` prints."""

from typing import TYPE_CHECKING

from macft.errors import counted

if TYPE_CHECKING:
    from macft.models.tokenization.tokenizer import Tokenizer
    from macft.report.image_summaries import ImageSummary
    from macft.report.summaries import ShownExample


def describe_images(summary: "ImageSummary") -> str:
    width, height = summary["largest"]
    return (
        f"{counted(summary['distinct'], 'image')} in {counted(summary['rows'], 'row')}, of up to {width}×{height} "
        f"pixels. They take {summary['tokens']:,} tokens in all, and up to {summary['most_tokens']:,} each "
        "(data.image_size)."
    )


def with_image_names(text: str, example: "ShownExample", tokenizer: "Tokenizer", start: int = 0) -> str:
    """Puts each image's name in the place of its tokens, in the text of an example's tokens from `start` on."""
    for image in example.get("images", ()):
        if image["start"] >= start:
            placeholders = tokenizer.decode(example["tokens"][image["start"] : image["end"]])
            name = f"[{image['name']}, {image['width']}×{image['height']}, {counted(image['tokens'], 'token')}]"
            text = text.replace(placeholders, name, 1)
    return text

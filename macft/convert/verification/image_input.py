"""The input on which an export's vision tower is checked: a small picture that is made here, and a text after it."""

import numpy as np

from macft.adapters.source import Source
from macft.convert.verification.contents import SAMPLE_TEXTS
from macft.data.examples import Tokens
from macft.data.images.reader import ImageReader
from macft.data.images.record import is_image_key
from macft.notices import quiet

# The picture is not square, so that swapped axes show, and it is small, since a tower is slow on a CPU.
_TOKENS_HIGH = 3
_TOKENS_WIDE = 4


def sample_image_input(source: Source) -> Tokens:
    """Returns the sequence. Its loss mask marks the tokens after the picture, whose outputs are compared."""
    vision = source.model.spec.vision
    assert vision
    token_side = vision.patch_size * vision.merge_size
    patches = (_TOKENS_HIGH * vision.merge_size, _TOKENS_WIDE * vision.merge_size)
    colors = np.random.default_rng(0).integers(0, 256, (*patches, 3), np.uint8)
    pixels = colors.repeat(vision.patch_size, axis=0).repeat(vision.patch_size, axis=1)
    reader = ImageReader(source.model, _TOKENS_WIDE * token_side, is_for_data_set=False)
    with quiet(True):  # A model that reads every image at one size says so.
        image = reader.read(pixels, None)

    tokenizer = source.model.tokenizer
    opening_ids, _ = tokenizer.special_prefix_and_suffix
    (text_ids,) = tokenizer.encode([reader.processor.framed(reader.processor.text(image)) + SAMPLE_TEXTS[0]])
    token_ids = opening_ids + text_ids
    tokens = Tokens(token_ids, bytearray(len(token_ids))).with_images([image])
    first_compared = int(np.flatnonzero(is_image_key(np.array(tokens.prefix_keys)))[-1]) + 1
    tokens.loss_mask[first_compared:] = b"\1" * (len(token_ids) - first_compared)
    return tokens

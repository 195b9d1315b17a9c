"""Image files, and rows that name them."""

import base64
import io
from itertools import groupby

import numpy as np

from macft.recipe_files import load_recipe
from macft.training.setup import open_data
from tests.support.tiny_vision import picture

IMAGE = {"type": "image"}


def text(content):
    return {"type": "text", "text": content}


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def save_pictures(folder, count):
    """Saves images of two shapes as 0.png, 1.png and so on, and returns them."""
    folder.mkdir(parents=True, exist_ok=True)
    images = [picture(seed, *[(40, 24), (20, 30)][seed % 2]) for seed in range(count)]
    for number, image in enumerate(images):
        image.save(folder / f"{number}.png")
    return images


def read_dataset(model, source, **changes):
    """Reads rows as training does. Keys are a recipe's, with `__` for the dot."""
    settings = {"model": model, "data.train": source, "data.valid": "none"}
    _, _, dataset = open_data(load_recipe(settings | {key.replace("__", "."): value for key, value in changes.items()}))
    return dataset


def sequences_of(examples):
    return [examples.tokens_in(span) for index in range(len(examples)) for span in examples.spans(index)]


def trained_texts(dataset):
    """Returns the text of each stretch of tokens that is in the loss."""
    decode = dataset.reader.model.tokenizer.decode
    examples = dataset.train
    stretches = groupby(zip(examples.tokens.tolist(), examples.loss_mask), key=lambda pair: pair[1])
    return [decode([token for token, _ in run], markers=False).strip() for is_trained, run in stretches if is_trained]


def pixels_of(record):
    return np.asarray(record.pixel_inputs()["pixel_values"])

"""Rows with images for both sides of a test: as transformers' processor encodes them, and as macft's tokens."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch

from macft.data.examples import ExampleBuilder, Tokens
from macft.data.images.record import ImageRecord
from macft.models.spec import read_spec
from tests.support import tiny_vision

MODELS = {family: (family, {}) for family in tiny_vision.FAMILIES}
MODELS["gemma4_26b"] = ("gemma4", {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0})

WIDE = tiny_vision.picture(0, 40, 24)
TALL = tiny_vision.picture(1, 16, 32)
LIKE_WIDE = tiny_vision.picture(2, 40, 24)
CHATS = [
    [WIDE, "and", TALL, "Which of the two is brighter?"],
    [WIDE, "and", TALL, "Count."],  # It shares both images.
    [LIKE_WIDE, "and", TALL, "Count."],  # It has the same token ids, and shares neither.
    ["There is no picture here."],
    ["Look closely at this one:", WIDE, "What is it?"],  # An image is computed again after another prefix.
]
_PER_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass
class Row:
    tokens: Tokens
    """Every token but the first and the placeholders has a loss."""
    stock_inputs: dict[str, torch.Tensor]


def model_folder(tiny_vision_model, name, **more_changes):
    family, changes = MODELS[name]
    return tiny_vision_model(family, **changes, **more_changes)


def encoded(folder, chats=CHATS):
    """Encodes each chat, which is the texts and pictures of one user's turn, as a prompt."""
    processor = tiny_vision.reference_processor(folder)
    vision = read_spec(folder).vision
    return [_row(processor, vision, parts) for parts in chats]


def examples_of(rows):
    builder = ExampleBuilder()
    for number, row in enumerate(rows):
        builder.add(number, row.tokens)
    return builder.build()


def stock_logits(model, row, generated=()):
    """Returns (tokens, vocab_size) from one whole pass over the row, and over any text that was generated after it."""
    inputs = dict(row.stock_inputs)
    for name in inputs.keys() & _PER_TOKEN_INPUTS:
        values = list(generated) if name == "input_ids" else [int(name == "attention_mask")] * len(generated)
        inputs[name] = torch.cat([inputs[name], inputs[name].new_tensor([values])], dim=1)
    return model(**inputs, use_cache=False).logits[0]


def stock_loss(model, rows):
    """Returns the mean cross-entropy, and the logits that it is taken over: (positions, vocab_size)."""
    logits = []
    targets = []
    for row in rows:
        has_loss = torch.tensor(list(row.tokens.loss_mask), dtype=torch.bool)
        logits.append(stock_logits(model, row)[:-1][has_loss[1:]])
        targets.append(torch.tensor(row.tokens.ids)[has_loss])
    loss = torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(targets))
    return loss, torch.cat(logits).detach().numpy()


def _row(processor, vision, parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    pictures = [part for part in parts if not isinstance(part, str)]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=[text], images=[pictures] if pictures else None, return_tensors="pt")
    token_ids = inputs["input_ids"][0].numpy()
    is_image = token_ids == vision.image_token_id
    loss_mask = ~is_image
    loss_mask[0] = False
    tokens = Tokens(token_ids.tolist(), bytearray(loss_mask.tobytes()))
    if pictures:
        tokens.images = tuple(_record(processor, vision, picture) for picture in pictures)
        keys = token_ids.copy()
        keys[is_image] = np.concatenate([image.keys for image in tokens.images])
        tokens.prefix_keys = keys.tolist()
    return Row(tokens, dict(inputs))


def _record(processor, vision, picture):
    text = processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])
    inputs = processor(text=[text], images=[[picture]], return_tensors="np")
    token_count = int((inputs["input_ids"] == vision.image_token_id).sum())
    grid = (1, token_count)  # Only M-RoPE reads it.
    if "image_grid_thw" in inputs:
        grid = tuple((inputs["image_grid_thw"][0, 1:] // vision.merge_size).tolist())
    pixel_inputs = {name: values for name, values in inputs.items() if name not in _PER_TOKEN_INPUTS}
    return ImageRecord(hashlib.sha256(picture.tobytes()).hexdigest(), token_count, grid, lambda: pixel_inputs)

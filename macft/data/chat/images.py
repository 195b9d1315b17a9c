"""Places a chat's images among its messages, and expands each to its placeholder tokens once the chat is rendered.

Until then, a message's text has an `IMAGE_MARK` for each image, and its `images` has whatever names or holds them.
So all that works on a message's text works with images too.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from macft.data.chat.conversations import Conversation
from macft.data.chat.messages import IMAGE_MARK, Message
from macft.data.chat.rendering import prompt_text, render_turns
from macft.data.chat.template import ChatTemplate
from macft.data.chat.turns import Turn
from macft.data.examples import Tokens
from macft.data.images.files import BadImage
from macft.data.images.reader import ImageReader
from macft.data.images.record import ImageRecord
from macft.data.reading.rows import BadRow, SkipRow


def render_turns_with_images(
    template: ChatTemplate, chat: Conversation, max_length: int, reader: ImageReader
) -> list[Turn]:
    """Does what `render_turns` does, for a chat that has images."""
    answers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    last_trained = max((index for index in answers if index not in chat.context_only), default=0)
    images = _read_images(chat, chat.messages[:last_trained], reader)
    turns = render_turns(template, replace(chat, messages=without_images(chat.messages)), max_length)
    if not images:
        return turns

    count = 0
    for turn in turns:
        first = count if turn.continues else 0
        turn.prompt, expanded_count = _expand(template, turn.prompt, images[first:], reader)
        _expand(template, turn.answer, [], reader)
        count = first + expanded_count
        turn.images = tuple(images[:count])
    _check_none_dropped(template, count, images)
    return turns


def render_prompt_with_images(template: ChatTemplate, chat: Conversation, reader: ImageReader) -> Tokens:
    """Returns the tokens from which generation answers a chat that has images."""
    images = _read_images(chat, chat.messages, reader)
    text = prompt_text(template, without_images(chat.messages), chat.tools)
    text, count = _expand(template, text, images, reader)
    _check_none_dropped(template, count, images)
    (ids,) = template.tokenizer.encode_marked([text])
    return Tokens.of_prompt(ids).with_images(images)


def _read_images(chat: Conversation, messages: Sequence[Message], reader: ImageReader) -> list[ImageRecord]:
    """Reads the images of some of a chat's messages."""
    if reader.refusal:
        raise SkipRow(f"a message has a part that is not text (image), and {reader.refusal}")
    references = [reference for message in messages for reference in message.get("images", ())]
    if any(reference is None or isinstance(reference, int) for reference in references):
        raise BadRow("a message has an image part with no image in it")
    try:
        return reader.read_all(references, chat.image_folder)
    except BadImage as problem:
        raise BadRow(str(problem)) from None


def without_images(messages: list[Message]) -> list[Message]:
    """Returns the messages as a template takes them, with only a mark where each image was."""
    return [{key: value for key, value in message.items() if key != "images"} for message in messages]


def _expand(template: ChatTemplate, text: str, images: Sequence[ImageRecord], reader: ImageReader) -> tuple[str, int]:
    """Puts each image's tokens in its place, and also returns how many places there were.

    A template that knows images has written the model's marker there. In any other, the `IMAGE_MARK` is still there.
    """
    processor = reader.processor
    pieces = re.split(f"({IMAGE_MARK}|{re.escape(processor.marker)})", text)
    places = range(1, len(pieces), 2)
    if len(places) > len(images) or any(processor.token in piece for piece in pieces[::2]):
        raise BadRow(
            f"its text holds this model's own marker for an image, which the chat template ({template.name}) cannot "
            "keep as plain text. Write <image> for each image"
        )
    for place, image in zip(places, images):
        image_text = processor.text(image)
        pieces[place] = processor.framed(image_text) if pieces[place] == IMAGE_MARK else image_text
    return "".join(pieces), len(places)


def _check_none_dropped(template: ChatTemplate, count: int, images: Sequence[ImageRecord]) -> None:
    if count < len(images):
        raise BadRow(
            f"the chat template ({template.name}) drops an image. Move it to a user's message, or set "
            "data.chat_template=plain-tools, which keeps everything"
        )

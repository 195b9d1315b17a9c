"""Finds the place in a chat for each image that comes beside it, as in a row's image column."""

from collections.abc import Sequence

from macft.data.chat.conversations import Conversation
from macft.data.chat.messages import IMAGE_MARK, Message
from macft.data.reading.image_columns import IMAGE_TAG, check_image_count
from macft.data.reading.rows import BadRow


def place_images(chat: Conversation, images: Sequence[object]) -> None:
    """Puts the images where the chat has empty image parts, or else `<image>` tags, or else before its first question.

    A chat that has as many images of its own is taken to have these.
    """
    references = [reference for message in chat.messages for reference in message.get("images", ())]
    empty_parts = [reference for reference in references if reference is None or isinstance(reference, int)]
    prompts = [index for index, message in enumerate(chat.messages) if message["role"] != "assistant"]
    tag_count = sum(chat.messages[index]["content"].count(IMAGE_TAG) for index in prompts)
    if empty_parts:
        _fill_parts(chat.messages, empty_parts, images)
    elif references:
        if images:
            check_image_count(len(references), "image part", images)
            chat.unused.add("the images beside a chat that has its own")
    elif tag_count:
        check_image_count(tag_count, f"{IMAGE_TAG} tag", images)
        _replace_tags(chat.messages, prompts, images)
    elif images:
        _put_before_first_question(chat.messages, images)


def user_message(text: str, images: Sequence[object]) -> Message:
    """Returns a message that has the images within it, so that a chat can go on from it."""
    chat = Conversation([{"role": "user", "content": text}])
    if images:
        place_images(chat, images)
    return chat.messages[0]


def _fill_parts(messages: list[Message], empty_parts: list[int | None], images: Sequence[object]) -> None:
    """A part takes the next image, unless it gives the `index` of one."""
    numbers = [position if index is None else index for position, index in enumerate(empty_parts)]
    check_image_count(len(set(numbers)), "image part", images)
    if set(numbers) != set(range(len(images))):
        raise BadRow(f"the indices of its image parts should run from 0 to {len(images) - 1}")
    filling = iter(numbers)
    for message in messages:
        for position, reference in enumerate(message.get("images", ())):
            if reference is None or isinstance(reference, int):
                message["images"][position] = images[next(filling)]


def _replace_tags(messages: list[Message], prompts: list[int], images: Sequence[object]) -> None:
    start = 0
    for index in prompts:
        message = messages[index]
        count = message["content"].count(IMAGE_TAG)
        if count:
            message["content"] = message["content"].replace(IMAGE_TAG, IMAGE_MARK)
            message["images"] = list(images[start : start + count])
            start += count


def _put_before_first_question(messages: list[Message], images: Sequence[object]) -> None:
    """This is where TRL and mlx-vlm put them."""
    for message in messages:
        if message["role"] == "user":
            message["content"] = IMAGE_MARK * len(images) + message["content"]
            message["images"] = list(images)
            return
    raise BadRow("it has an image, and no message of the user's to put it in")

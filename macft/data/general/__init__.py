"""General text, which stands for all that a model can do beside its tuning.

All of it is model-written, for macft, and none comes from a data set. `chats.jsonl` has questions and answers on many
subjects, and `texts.jsonl` has prose, code and arithmetic. Both are mostly in English, with some in other languages.
"""

import json
from pathlib import Path

from macft.json_types import JsonObject

_FOLDER = Path(__file__).parent


def general_chats() -> list[JsonObject]:
    """Returns rows with `messages`, in which a user and an assistant take turns."""
    return _read("chats.jsonl")


def general_texts() -> list[JsonObject]:
    """Returns rows with a `text`."""
    return _read("texts.jsonl")


def _read(name: str) -> list[JsonObject]:
    return [json.loads(line) for line in (_FOLDER / name).read_bytes().splitlines()]

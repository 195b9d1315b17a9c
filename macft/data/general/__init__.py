"""General text, which stands for all that a model can do beside its tuning.

All of it is model-written, for macft, and none comes from a data set. `chats.jsonl` has questions and answers on many
subjects, and `texts.jsonl` has prose, code and arithmetic. Quantized exports are calibrated on those two.
Forgetting is measured on `short-chats.jsonl`, and `train.replay` trains on `replay-prompts.txt`, which asks none of
its questions. Each is mostly in English, with some in other languages.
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


def short_chats() -> list[JsonObject]:
    """Returns rows with a `prompt` and a `completion`. They are short, since forgetting shows as an answer opens."""
    return _read("short-chats.jsonl")


def replay_prompts() -> list[str]:
    """Returns prompts that have no answer. A stored run depends on them, so a change needs a migration."""
    return (_FOLDER / "replay-prompts.txt").read_text("utf-8").splitlines()


def _read(name: str) -> list[JsonObject]:
    return [json.loads(line) for line in (_FOLDER / name).read_bytes().splitlines()]

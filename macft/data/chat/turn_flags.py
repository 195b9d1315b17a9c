"""The keys with which data sets mark a turn as not to be trained: `weight`, `train_on_turn`, `loss_mask` and others."""

import re
from functools import lru_cache
from typing import Any

from macft.data.reading.labels import as_number
from macft.data.reading.rows import BadRow, is_missing

# Without separators or letter case.
_FLAG = re.compile(
    r"(?P<not>no|not|dont|donot|skip|ignore|exclude|disable|mask)?(?:do|is|should|has|use|compute|calc|calculate|with"
    r"|step|turn|include)?(?:in|for|from|on)?(?:train(?:ing|able|ed)?|loss|weight|learn(?:able)?|supervised?)"
    r"(?:on|this|turn|message|mask|weight|scale|flag)*"
    r"|(?P<alone>(?:is)?(?:masked|ignored?|skip(?:ped)?|excluded?))|(?P<unclear>mask)"
)
_WORDS = {"yes": 1, "y": 1, "on": 1, "no": 0, "n": 0, "off": 0}


@lru_cache(1024)
def flag_named(key: str) -> re.Match[str] | None:
    return _FLAG.fullmatch(re.sub(r"[\s_-]", "", key[:60].lower()))


def is_trained(rest: dict[str, Any], is_answer: bool, unused: set[str]) -> bool:
    """By the flags among these keys, which are taken out."""
    trained = True
    if is_answer and isinstance(rest.get("label"), bool):
        trained = rest.pop("label")
    for key, flag in [(key, flag) for key in rest if (flag := flag_named(str(key)))]:
        value = rest.pop(key)
        if is_missing(value):
            continue
        number = _WORDS.get(str(value).strip().lower(), as_number(value))
        if is_answer and (flag["unclear"] or number is None or number < 0):
            raise BadRow(
                f"an answer has {key}={str(value)[:40]}, which may or may not mean that it is to be trained. "
                "Mark the answers to leave out with weight=0, and remove that key"
            )
        wanted = bool(number) != bool(flag["not"] or flag["alone"])
        if not is_answer:
            unused.update([f"the key {key} of a message that is no answer"] if wanted or flag["unclear"] else [])
            continue
        if number not in (0, 1):
            unused.add(f"the size of a {key} that is neither 0 nor 1")
        trained &= wanted
    return trained

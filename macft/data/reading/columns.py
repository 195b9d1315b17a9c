"""Lists the usual names of columns, and finds the column that is meant."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from macft.errors import MacftError, listing, suggestion
from macft.recipe import Data

TEXT = ("text", "sentence", "content", "review", "comment", "comment_text", "tweet", "message", "utterance", "quote",
        "document", "body")  # fmt: skip
LABEL = ("label", "labels", "category", "categories", "class", "sentiment", "intent", "intents", "target", "tags",
         "topic", "topics", "emotion")  # fmt: skip
MESSAGES = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog")
QUESTION = ("prompt", "instruction", "question", "query")
PROMPT = (*QUESTION, "user", "human")
CONTEXT = ("input", "context")
COMPLETION = ("completion", "output", "response", "answer", "assistant")
CAPTION = ("caption", "description", "transcription", "ground_truth", "json", "markdown", "latex")
IMAGE = ("image", "images")
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
PAIR = ("chosen", "rejected")
SCORE = ("score", "scores", "rating", "ratings", "stars", "similarity", "similarity_score", "relatedness_score")
WORDS = ("tokens", "words", "token", "word", "form", "tokenized_text")
SPANS = ("entities", "spans", "ents", "annotations")
TAGS = ("ner_tags", "ner_tag", "ner", "ner_labels", "tags", "tag", "labels", "label", "word_labels", "bio", "bio_tags",
        "iob", "iob_tags", "slots", *SPANS, "upos", "pos_tags", "pos", "xpos", "chunk_tags")  # fmt: skip
"""The names of a column of word tags or spans. Where rows have several of these, the earliest is taken."""
_NUMBERED_TEXT_PAIRS = [
    (f"{name}{first}", f"{name}{second}")
    for name in ("sentence", "text", "question")
    for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"))
]
TEXT_PAIRS = [
    *_NUMBERED_TEXT_PAIRS,
    ("text", "text_pair"),
    ("text", "text2"),
    ("text", "hypothesis"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
]
"""The names of a pair's first and second text. Where rows have several of these, the earliest is taken."""
USUAL = {*TEXT, *LABEL, *MESSAGES, *PROMPT, *CONTEXT, *COMPLETION, *SYSTEM, *PAIR, *SCORE, *IMAGE, "anchor"}
USUAL.update(*TEXT_PAIRS, ("tokens", "ner_tags", "entities", "spans"))

COLUMN_KEYS = ("text_column", "pair_column", "label_column", "prompt_column", "completion_column")
"""The recipe's keys under `data` that name a column."""
NO_HEADER = "If the table has no header, set data.header=0: its columns are then named 1, 2, 3."

_ID_COLUMN = re.compile(r"(.*_)?(id|idx|index|uid)|unnamed.*|__index_level.*|#|no\.?|")
_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|tab|xlsx)(\.gz)?$")


@lru_cache(4096)
def plain_name(name: str) -> str:
    """Normalises a column's name: lower case, no byte-order mark, and one underscore between words."""
    return re.sub(r"[\s_-]+", "_", name.strip().lstrip("\ufeff").lower())


def is_id_column(name: str) -> bool:
    """Tells whether a column's name says that it only numbers or identifies the rows."""
    return bool(_ID_COLUMN.fullmatch(plain_name(name)))


def chosen_names(settings: Data) -> set[str]:
    """Returns the normalised names of the columns that the recipe chooses."""
    names = {settings.text_column, settings.pair_column, settings.prompt_column}
    image_columns = [] if settings.image_column == "none" else settings.image_column
    for setting in (settings.label_column, settings.completion_column, image_columns):
        if isinstance(setting, str):
            names.add(setting)
        else:
            names.update(setting)
    names.discard("auto")
    return set(map(plain_name, names))


def known_names(settings: Data) -> set[str]:
    """Returns the names by which a header is recognised: the usual ones, and those that the recipe chooses."""
    # A number that names a column of a table with no header must not find a header among its rows.
    return USUAL | {name for name in chosen_names(settings) if not name.isdecimal()}


def matching(columns: Iterable[str], names: Sequence[str]) -> list[str]:
    """Returns the columns whose normalised name is one of `names`."""
    return [column for column in columns if plain_name(column) in names]


def find_column(columns: Sequence[str], names: Sequence[str], key: str, setting: str = "auto") -> str | None:
    """Returns the column that `setting` names or, if that is `auto`, the only column with one of the usual `names`.

    `key` is the setting's key under `data`, for messages.
    """
    if setting == "auto":
        candidates = matching(columns, names)
    else:
        candidates = matching(columns, [plain_name(setting)])
        if not candidates:
            hint = f" {NO_HEADER}" if setting.isdecimal() else suggestion(setting, columns)
            raise MacftError(f"data.{key}: there is no column {setting}. The columns are {listing(columns)}.{hint}")
    if not candidates:
        return None
    if len(set(map(plain_name, candidates))) > 1:
        raise MacftError(f"Both {candidates[0]} and {candidates[1]} could be meant. Choose one with data.{key}.")
    return candidates[0]


def unknown_columns_error(columns: Sequence[str], file: str) -> MacftError:
    """Returns the error for a file in which no column has a usual name."""
    message = (
        f"Cannot tell what to train on in {file}, whose columns are {listing(columns, 30)}. "
        "For a classifier, set data.text_column and data.label_column. For answers, set data.prompt_column and "
        "data.completion_column. For plain text, set data.text_column and task=sft."
    )
    if _TABLE_SUFFIX.search(file.lower()) and "1" not in columns:
        message += f" {NO_HEADER}"
    return MacftError(message)

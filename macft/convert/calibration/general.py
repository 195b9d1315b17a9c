"""The general text that macft ships, as a model's own tokens."""

import numpy as np

from macft.adapters.source import Source
from macft.convert.stop_tokens import chat_template
from macft.data.examples import ExampleBuilder, Examples
from macft.data.general import general_chats, general_texts
from macft.json_types import JsonObject
from macft.models.tokenization.loading import has_tokenizer
from macft.notices import quiet
from macft.recipe import Data
from macft.tasks.common.loss_positions import completion_tokens
from macft.tasks.common.row_reader import RowReader
from macft.tasks.datasets.calibration_sample import random_sample
from macft.tasks.sft import Supervised

_MAX_LENGTH = 384
# A model with no tokenizer gets random token ids. The lowest ids are usually special tokens, and are left out.
_RANDOM_SEQUENCES = 32
_RANDOM_SEQUENCE_LENGTH = 64
_FIRST_RANDOM_ID = 3


def general_examples(source: Source) -> Examples:
    """Tokenizes the general text, in random order. Chats go through the source's template, if it has one."""
    # No sequence is longer than training allowed, so none needs more memory.
    max_length = min(_MAX_LENGTH, source.model.spec.max_position_embeddings, source.metadata.max_length or _MAX_LENGTH)
    if not has_tokenizer(source.model.tokenizer_folder):
        return _random_examples(source.model.spec.vocab_size, min(max_length, _RANDOM_SEQUENCE_LENGTH))

    with quiet(True):  # What is cut or skipped here is none of the user's data.
        template = chat_template(source)
        chats = general_chats()
        if template is None:
            chats = [_as_plain_text(chat) for chat in chats]
        reader = RowReader(source.model, Data(train="", max_length=max_length), template)
        opened = reader.rows([chats + general_texts()])
        examples = Supervised.read_split(reader, opened.sample, opened.rows)
    return random_sample(examples, None, seed=0)


def _as_plain_text(chat: JsonObject) -> JsonObject:
    return {"text": "\n\n".join(message["content"] for message in chat["messages"])}


def _random_examples(vocab_size: int, length: int) -> Examples:
    sequences = np.random.default_rng(1).integers(_FIRST_RANDOM_ID, vocab_size, (_RANDOM_SEQUENCES, length))
    builder = ExampleBuilder()
    for number, token_ids in enumerate(sequences.tolist()):
        builder.add(number, completion_tokens(token_ids, prompt_length=1))
    return builder.build()

"""Tokenizes rows for an embedding model. A row gives its query, its positives and its negatives, each as an example."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.errors import counted
from macft.models.sentence_modules.caveats import say_if_run_otherwise_than_intended, suggest_prompts
from macft.models.sentence_modules.modules import DOCUMENT, QUERY, SentenceModules
from macft.notices import notice
from macft.tasks.common.pooled_texts import PooledTextEncoder
from macft.tasks.common.retrieval_rows import NEGATIVE, POSITIVE, QUERY_ALONE, RetrievalRow, text_key
from macft.tasks.common.row_reader import RowReader

_ROWS_TOKENIZED_AT_ONCE = 256
_NO_PASSAGE = 0
"""The second key of a query's own example. No `text_key` is 0."""
# A few texts may differ only in an accent that the tokenizer drops. More than this share changes the metrics.
_NOTABLE_SHARE_OF_MERGED_TEXTS = 0.02


class _TextKeys:
    """Gives one key to texts that have the same tokens, as after a cut, since they are the same to the model."""

    def __init__(self) -> None:
        self._key_by_tokens: dict[int, int] = {}
        self._merged_keys: set[int] = set()
        """The `text_key` of each text that was given another text's key."""

    def of(self, text: str, tokens: Tokens) -> int:
        """Returns the `text_key` of the first text that had these tokens."""
        key_of_text = text_key(text)
        key = self._key_by_tokens.setdefault(hash(tuple(tokens.ids)), key_of_text)
        if key != key_of_text:
            self._merged_keys.add(key_of_text)
        return key

    def say_if_many_are_merged(self, max_length: int) -> None:
        """A search has to tell such passages apart and cannot, while the metrics count any of them as the answer."""
        merged_count = len(self._merged_keys)
        text_count = merged_count + len(self._key_by_tokens)
        if merged_count > _NOTABLE_SHARE_OF_MERGED_TEXTS * text_count:
            notice(
                f"The model cannot tell {counted(merged_count, 'text')} of {text_count:,} from others, so they count "
                f"as those, which flatters the metrics. They differ only past the limit of {max_length:,} tokens, or "
                "in characters that its tokenizer lacks. Raise data.max_length, or choose another model."
            )


def tokenize_retrieval_splits(reader: RowReader, splits: Sequence[list[RetrievalRow]]) -> list[Examples]:
    """Returns each split's examples, with their `text_keys` and `relevance`."""
    encoder = PooledTextEncoder(reader)
    say_if_run_otherwise_than_intended(reader.model)
    if splits[0]:
        _check_prompts(reader, encoder.modules, first_row=splits[0][0])

    text_keys = _TextKeys()
    examples = [_tokenize(encoder, rows, text_keys) for rows in splits]
    text_keys.say_if_many_are_merged(encoder.modules.max_length)
    return examples


def _check_prompts(reader: RowReader, modules: SentenceModules, first_row: RetrievalRow) -> None:
    """Tells the user if the texts seem to lack a prompt that the model expects, or to get it twice."""
    if reader.settings.query_prompt == "auto":
        suggest_prompts(reader.model, modules, first_row.query)
    sample_texts = {QUERY: first_row.query, DOCUMENT: first_row.positives[0]}
    # Data that was prepared for another trainer may have the prompts written into it.
    for name, text in sample_texts.items():
        prompt = modules.prompt(name).strip()
        if prompt and text.startswith(prompt):
            notice(f"The data's texts already begin with the {name} prompt, and so get it twice. Take it out of them.")


def _tokenize(encoder: PooledTextEncoder, rows: list[RetrievalRow], text_keys: _TextKeys) -> Examples:
    """Returns the examples of one split. A passage's keys are its query's and its own."""
    builder = ExampleBuilder()
    key_pairs = []
    relevance = []
    for start in range(0, len(rows), _ROWS_TOKENIZED_AT_ONCE):
        group = rows[start : start + _ROWS_TOKENIZED_AT_ONCE]
        tokens_of_query = _tokens_by_text(encoder, [row.query for row in group], QUERY)
        passages = [passage for row in group for passage in row.passages]
        tokens_of_passage = _tokens_by_text(encoder, passages, DOCUMENT)

        for row in group:
            tokens = tokens_of_query[row.query]
            query_key = text_keys.of(row.query, tokens)
            builder.add(row.number, tokens)
            key_pairs.append((query_key, _NO_PASSAGE))
            for passage in row.passages:
                tokens = tokens_of_passage[passage]
                builder.add(row.number, tokens)
                key_pairs.append((query_key, text_keys.of(passage, tokens)))

            relevance.append(QUERY_ALONE)
            relevance += [POSITIVE] * len(row.positives)
            relevance += [NEGATIVE] * len(row.negatives)

    return replace(
        builder.build(),
        text_keys=np.array(key_pairs, np.int64).reshape(-1, 2),
        relevance=np.array(relevance, np.int32),
    )


def _tokens_by_text(encoder: PooledTextEncoder, texts: list[str], prompt_name: str) -> dict[str, Tokens]:
    """Tokenizes each distinct text once."""
    distinct_texts = list(dict.fromkeys(texts))
    prompt = encoder.modules.prompt(prompt_name)
    return dict(zip(distinct_texts, encoder.encode(distinct_texts, prompt)))

"""Compares a model before and after tuning: its metrics, its completions, its mistakes and its embeddings."""

import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from macft.backends.decoding.sampling import Sampling
from macft.data.chat.replies import ReplyParser
from macft.data.examples import Examples, Tokens
from macft.data.reading.tag_schemes import Span
from macft.errors import MacftError
from macft.inference.data_files.texts import Texts
from macft.inference.generation.completions import TextCompletion
from macft.inference.generation.generator import Generator, raise_if_failed
from macft.inference.generation.sequences import Request
from macft.inference.mean_states import find_word, mean_hidden_states
from macft.inference.session import InferenceSession
from macft.runtime.engine import Engine

TRUNCATION_MARK = " […]"
_COMPARED_COMPLETIONS = 3
_MAX_PLAIN_TEXT_PROMPT = 64  # A plain text's prompt is its first half, up to this many tokens.
# These bound the time that measuring drift takes.
_TEXTS_SEARCHED = 500
_MAX_WORDS = 60
_CONTEXTS_PER_WORD = 3
_CONTEXT_CHARACTERS = 120  # On each side of the word.
_WORD = re.compile(r"[^\W\d_]{4,24}")  # Letters only. Shorter words are mostly function words.


class ComparedCompletions(TypedDict):
    """A prompt, the data's own answer, and what the model generates after tuning and before."""

    prompt: str
    expected: str
    tuned: str
    base: str


class Exchange(NamedTuple):
    """A prompt to complete, with the tokens of the data's own answer."""

    prompt: Tokens
    answer: list[int]
    is_chat: bool
    max_tokens: int
    """The most tokens in a completion of it."""


class WordDrift(TypedDict):
    """How far tuning has moved a word's contextual embedding."""

    word: str
    distance: float
    """The cosine distance, averaged over the word's contexts."""
    contexts: int
    """The number of texts that it was embedded in. With 0, it was embedded alone."""


class Comparison(TypedDict):
    """What `compare` gives for one run."""

    base: dict[str, object]
    """The task's metrics and details before tuning."""
    tuned: dict[str, object]
    answers: list[ComparedCompletions]
    drift: list[WordDrift]
    plot: NotRequired[str]
    """The path of the drift's chart, which the command writes."""


class Mistake(TypedDict):
    """A text that a classifier labelled wrongly."""

    text: str
    expected: str
    predicted: str
    value: float
    """Its loss."""


def compare_with_untuned(session: InferenceSession, data: object, words: Sequence[str], max_tokens: int) -> Comparison:
    """Compares the model with the one that its run began with, on `data` or else on the run's held-out rows.

    `words` are those whose drift is measured. By default they are the data's common ones.
    """
    source = session.source
    if not source.is_tuned:
        raise MacftError("This is a plain model, with no adapter to compare it with.")
    has_only_words = bool(words) and data is None and not source.validation_examples_file
    examples = None if has_only_words else session.read_eval_data(data).examples
    comparison = Comparison(base={}, tuned={}, answers=[], drift=_embedding_drift(session, examples, words))
    if not examples:
        return comparison

    comparison["tuned"] = session.metrics(examples)
    with session.untuned():
        comparison["base"] = session.metrics(examples)
    if source.has_lm_head:
        examples = session.task.with_right_answers(examples) or examples
        indices = evenly_spaced(examples, _COMPARED_COMPLETIONS)
        is_chat = has_chats(session, examples)
        exchanges = [first_exchange(examples, index, is_chat, max_tokens) for index in indices]
        comparison["answers"] = compare_completions(session, exchanges)
    return comparison


# Completions.


def evenly_spaced(examples: Examples, count: int) -> list[int]:
    """Returns the indices of up to `count` examples, from the first to the last."""
    indices = np.linspace(0, len(examples) - 1, count).astype(int)
    return np.unique(indices).tolist()


def has_chats(session: InferenceSession, examples: Examples) -> bool:
    """Returns whether the examples are prompts with answers, and not plain text."""
    are_plain_text_pairs = session.source.metadata.chat is False and examples.width == 2
    if not session.template or are_plain_text_pairs:
        return False
    # Plain text has a loss from its second token on.
    second_tokens = np.minimum(examples.offsets[:-1] + 1, len(examples.tokens) - 1)
    return not examples.in_answer[second_tokens].all()


def compare_completions(
    session: InferenceSession, exchanges: Sequence[Exchange], seconds: float = math.inf
) -> list[ComparedCompletions]:
    """Completes each prompt with the tuned model and with the untuned one.

    The two share `seconds`. A completion that is unfinished then, or after its `max_tokens`, is marked.
    """
    tokenizer = session.source.model.tokenizer

    def start(exchange: Exchange) -> TextCompletion:
        return session.completion_of(exchange.prompt, Sampling(exchange.max_tokens), opens_turn=exchange.is_chat)

    tuned = list(map(start, exchanges))
    base = list(map(start, exchanges))
    _complete_with_both_models(session, tuned, base, seconds)

    compared = []
    for exchange, tuned_completion, base_completion in zip(exchanges, tuned, base):
        replies = session.replies if exchange.is_chat else ReplyParser(tokenizer, None)
        prompt = exchange.prompt.ids
        completions = ComparedCompletions(
            prompt=replies.last_question(prompt),
            expected=replies.plain(prompt, tokenizer.decode_after(prompt, exchange.answer)),
            tuned=_as_text(replies, prompt, tuned_completion),
            base=_as_text(replies, prompt, base_completion),
        )
        compared.append(completions)
    return compared


def _as_text(replies: ReplyParser, prompt: list[int], completion: TextCompletion) -> str:
    text = replies.plain(prompt, completion.text)
    if not text:  # It may not have got past its reasoning.
        text = replies.read(prompt, completion.text).reasoning
    if completion.finish_reason != "stop":
        text += TRUNCATION_MARK
    return text


def _complete_with_both_models(
    session: InferenceSession, tuned: list[TextCompletion], base: list[TextCompletion], seconds: float
) -> None:
    """Generates `tuned` with the session's model, and `base` with the one that its run began with."""
    untuned_adapter = session.untuned_adapter_to_mix()
    if untuned_adapter is None:
        _complete(session.engine, {Request(): tuned}, seconds / 2)
        with session.untuned():
            _complete(session.engine, {Request(): base}, seconds / 2)
        return

    # With so few rows, a pass takes about as long as reading the weights. In one batch, both models share that.
    tuned_adapter = session.source.adapter
    try:
        batch = {Request(adapter=tuned_adapter): tuned, Request(adapter=untuned_adapter): base}
        _complete(session.engine, batch, seconds)
    finally:
        session.engine.use_adapter(tuned_adapter)


def _complete(engine: Engine, completions_by_request: dict[Request, list[TextCompletion]], seconds: float) -> None:
    """Generates until every completion has finished, or the time is up."""
    generator = Generator(engine)
    deadline = time.monotonic() + seconds
    for request, completions in completions_by_request.items():
        for completion in completions:
            generator.add(completion, request)
    while generator and time.monotonic() < deadline:
        generator.step()
    for completions in completions_by_request.values():
        for completion in completions:
            raise_if_failed(engine, completion)


def first_exchange(examples: Examples, index: int, is_chat: bool, max_tokens: int) -> Exchange:
    """Returns an example's first prompt, and the answer to it."""
    span = examples.spans(index)[0]
    tokens = examples.tokens[span].tolist()
    in_answer = examples.in_answer[span]
    start = max(1, min(len(tokens) // 2, _MAX_PLAIN_TEXT_PROMPT))
    if is_chat:
        start = int(in_answer.argmax())
    answer_length = int(np.append(in_answer[start:], False).argmin())
    prompt = examples.tokens_in(slice(span.start, span.start + start))
    return Exchange(prompt, tokens[start : start + answer_length], is_chat, max_tokens)


# A classifier's mistakes.


def worst_mistakes(session: InferenceSession, examples: Examples, logits: np.ndarray, count: int) -> dict[int, Mistake]:
    """Returns the `count` wrongly labelled examples with the highest loss, by index. `logits` is (examples, labels)."""
    mistakes = {}
    for wrong in session.task.worst_mistakes(examples, logits, count):
        mistakes[wrong.example] = Mistake(
            text=_example_text(session, examples, wrong.example),
            expected=_in_words(session, examples, wrong.example, wrong.expected),
            predicted=_in_words(session, examples, wrong.example, wrong.predicted),
            value=wrong.loss,
        )
    return mistakes


def _in_words(session: InferenceSession, examples: Examples, index: int, answer: str | list[Span]) -> str:
    """Returns a label as it is, and entities with their texts."""
    if isinstance(answer, str):
        return answer
    tokens = examples.sequences(index)[0].tolist()
    decode = session.source.model.tokenizer.decode
    entities = [f"{decode(tokens[span.start : span.end], markers=False).strip()} ({span.label})" for span in answer]
    return ", ".join(entities) or "none"


# Embeddings.


def _embedding_drift(session: InferenceSession, examples: Examples | None, words: Sequence[str]) -> list[WordDrift]:
    """Returns the cosine distance between each word's embeddings before and after tuning, the largest first.

    A word is embedded where it stands in the examples, or alone if it is not in them.
    """
    texts = []
    if examples:
        texts = [_example_text(session, examples, index) for index in range(min(len(examples), _TEXTS_SEARCHED))]
    if not words:
        words = _common_words(texts)
    # Even at one token for each character, the two sides then take no more than half of max_length.
    margin = min(_CONTEXT_CHARACTERS, session.data.row_reader().max_length // 4)
    contexts_by_word = {word: _contexts(word, texts, margin) for word in words}
    if not contexts_by_word:
        return []

    embedded_texts = []
    embedded_words = []
    for word, contexts in contexts_by_word.items():
        for text in contexts or [word]:
            embedded_texts.append(text)
            embedded_words.append(word)
    inputs = Texts(embedded_texts, embedded_words)
    after = mean_hidden_states(session.engine, session.data.row_reader(), inputs)
    with session.untuned():
        before = mean_hidden_states(session.engine, session.data.row_reader(), inputs)
    norms = np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1)
    distances = 1 - (before * after).sum(axis=1) / norms

    word_of_distance = np.array(embedded_words)
    drift = []
    for word, contexts in contexts_by_word.items():
        distance = float(distances[word_of_distance == word].mean())
        drift.append(WordDrift(word=word, distance=max(0.0, distance), contexts=len(contexts)))
    return sorted(drift, key=lambda entry: -entry["distance"])


def _common_words(texts: list[str]) -> list[str]:
    """Returns the words that occur in the most texts."""
    text_counts: Counter[str] = Counter()
    for text in texts:
        distinct_words = set(_WORD.findall(text.lower()))
        text_counts.update(sorted(distinct_words))  # Sorted, so that ties fall the same way in every process.
    # A word that is in nearly every text belongs to the chat template, or says little.
    max_count = max(2, len(texts) // 2)
    words = [word for word, count in text_counts.most_common() if count <= max_count]
    return words[:_MAX_WORDS]


def _contexts(word: str, texts: list[str], margin: int) -> list[str]:
    """Returns the word with `margin` characters on each side, from the first few texts that have it."""
    contexts = []
    for text in texts:
        match = find_word(word, text)
        if match:
            contexts.append(text[max(0, match.start() - margin) : match.end() + margin])
            if len(contexts) == _CONTEXTS_PER_WORD:
                break
    return contexts


def _example_text(session: InferenceSession, examples: Examples, index: int) -> str:
    tokens = examples.sequences(index)[0].tolist()
    return session.source.model.tokenizer.decode(tokens, markers=False).strip()

"""The model before tuning and after: its scores, its answers, its mistakes, and how its embeddings moved."""

import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from macft.backends.decoding.sampling import Sampling
from macft.data.chat.replies import Replies
from macft.data.examples import Examples
from macft.errors import MacftError
from macft.inference.embedding import embed, find_word
from macft.inference.generation import Generator, not_finite
from macft.inference.inputs import Texts
from macft.inference.runner import Runner
from macft.tasks.classifier import Classifier

CUT_SHORT, _COMPARED_ANSWERS = " […]", 3
_TEXTS_SEARCHED, _MOST_WORDS, _CONTEXTS_PER_WORD, _CONTEXT_CHARACTERS = 500, 60, 3, 120


def spread_over(examples: Examples, count: int) -> list[int]:
    return list(np.unique(np.linspace(0, len(examples) - 1, count).astype(int)).tolist())


def has_chats(runner: Runner, examples: Examples) -> bool:
    """False for plain text, which is trained on from its second token."""
    if not runner.template or (runner.source.metadata.chat is False and examples.width == 2):
        return False
    return not examples.in_answer[np.minimum(examples.offsets[:-1] + 1, len(examples.tokens) - 1)].all()


def answers(
    runner: Runner, examples: Examples, indices: Sequence[int], max_tokens: int, seconds: float = math.inf
) -> list[dict[str, str]]:
    """To each example's first prompt. Any that is unfinished after `max_tokens` or its share of `seconds` is marked."""
    tokenizer, found = runner.source.model.tokenizer, []
    is_chat = has_chats(runner, examples)
    replies = runner.replies if is_chat else Replies(tokenizer, None)
    prompts: list[list[int]] = []
    for index in indices:
        span = examples.spans(index)[0]
        tokens, trained = examples.tokens[span].tolist(), examples.in_answer[span]
        start = int(trained.argmax()) if is_chat else max(1, min(len(tokens) // 2, 64))
        end = start + int(np.append(trained[start:], False).argmin())
        prompts.append(prompt := tokens[:start])
        expected = tokenizer.decode_after(prompt, tokens[start:end])
        found.append({"prompt": replies.last_question(prompt), "expected": replies.plain(prompt, expected)})

    def write(side: str) -> None:
        generator, deadline = Generator(runner.engine), time.monotonic() + seconds / 2
        begun = [runner.answer(prompt, Sampling(max_tokens), opens_turn=is_chat) for prompt in prompts]
        for answer in begun:
            generator.add(answer)
        while generator and time.monotonic() < deadline:
            generator.step()
        for entry, prompt, answer in zip(found, prompts, begun):
            if answer.finish_reason == "error":
                raise not_finite(runner.engine)
            text = replies.plain(prompt, answer.text) or replies.read(prompt, answer.text).reasoning
            entry[side] = text + CUT_SHORT * (answer.finish_reason != "stop")

    write("tuned")
    with runner.untuned():
        write("base")
    return found


def worst_mistakes(runner: Runner, examples: Examples, logits: np.ndarray, count: int) -> dict[int, dict[str, Any]]:
    """By example."""
    assert isinstance(runner.task, Classifier) and examples.labels is not None
    task, truth = runner.task, examples.labels.toarray()
    guess, losses, names = task.decide(logits), task.losses(examples, logits), np.array(task.labels)
    wrong = np.flatnonzero((guess != truth).any(axis=1))
    return {
        index: {
            "text": _text(runner, examples, index),
            "expected": ", ".join(names[truth[index]]) or "none",
            "predicted": ", ".join(names[guess[index]]) or "none",
            "value": float(losses[index]),
        }
        for index in wrong[np.argsort(-losses[wrong], kind="stable")[:count]].tolist()
    }


def with_the_start(runner: Runner, data: str | None, words: Sequence[str], max_tokens: int) -> dict[str, Any]:
    """What `compare` gives for one run."""
    if not runner.source.is_tuned:
        raise MacftError("This is a plain model, with no adapter to compare it with.")
    examples = runner.examples(data) if data or runner.source.held_out or not words else None
    found: dict[str, Any] = {"base": {}, "tuned": {}, "answers": [], "drift": drift(runner, examples, words)}
    if examples:
        found["tuned"] = runner.scores(examples)
        with runner.untuned():
            found["base"] = runner.scores(examples)
        if runner.source.has_lm_head:
            examples = runner.task.with_right_answers(examples) or examples
            found["answers"] = answers(runner, examples, spread_over(examples, _COMPARED_ANSWERS), max_tokens)
    return found


def drift(runner: Runner, examples: Examples | None, words: Sequence[str]) -> list[dict[str, Any]]:
    """The cosine distance between each word's embeddings before and after, the largest first.

    A word is embedded where it stands in the examples, or alone if it is not there.
    """
    texts = [_text(runner, examples, i) for i in range(min(len(examples), _TEXTS_SEARCHED))] if examples else []
    if not words:
        # A word in nearly every text belongs to the chat template, or says little.
        uses = Counter(word for text in texts for word in sorted(set(re.findall(r"[^\W\d_]{4,24}", text.lower()))))
        words = [word for word, count in uses.most_common() if count <= max(2, len(texts) // 2)][:_MOST_WORDS]
    reach = min(_CONTEXT_CHARACTERS, runner.reading().max_length // 4)
    contexts = {word: _contexts(word, texts, reach) for word in words}
    pairs = [(text, word) for word, places in contexts.items() for text in places or [word]]
    if not pairs:
        return []
    given = Texts([text for text, _ in pairs], [word for _, word in pairs])
    after = embed(runner.engine, runner.reading(), given)
    with runner.untuned():
        before = embed(runner.engine, runner.reading(), given)
    distances = 1 - (before * after).sum(axis=1) / (np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1))
    owners = np.array(given.words)
    rows: list[dict[str, Any]] = [
        {"word": word, "distance": max(0.0, float(distances[owners == word].mean())), "contexts": len(places)}
        for word, places in contexts.items()
    ]
    return sorted(rows, key=lambda row: -row["distance"])


def _contexts(word: str, texts: list[str], reach: int) -> list[str]:
    found = [(text, match) for text in texts if (match := find_word(word, text))][:_CONTEXTS_PER_WORD]
    return [text[max(0, match.start() - reach) : match.end() + reach] for text, match in found]


def _text(runner: Runner, examples: Examples, index: int) -> str:
    return runner.source.model.tokenizer.decode(examples.sequences(index)[0].tolist(), markers=False).strip()

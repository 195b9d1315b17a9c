"""Sampling an answer, one token at a time, over a key-value cache."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from macft.errors import MacftError
from macft.models.tokenizer import Tokenizer
from macft.notices import notice
from macft.training.engine import Engine

_PROMPT_TOKENS_AT_ONCE = 512
_CONTEXT_FOR_SPACING = 4


def sample_tokens(
    engine: Engine,
    prompt: Sequence[int],
    stops: set[int],
    max_tokens: int,
    temperature: float = 0.0,
    seed: int | None = None,
) -> Iterator[int]:
    architecture, batcher, random = engine.architecture, engine.batcher(1), np.random.default_rng(seed)
    if len(prompt) >= architecture.context:
        raise MacftError(f"The prompt has {len(prompt):,} tokens, and the model's context is {architecture.context:,}.")
    tokens, cached, was_long = list(prompt), 0, False
    cache: dict[int, Any] = {}
    for _ in range(max_tokens):
        if len(tokens) >= architecture.context:
            notice("The answer has filled the model's context, and stops here.")
            return
        is_long = architecture.long_after is not None and len(tokens) > architecture.long_after
        if is_long != was_long:  # Every cached key was rotated for a short sequence.
            cache, cached, was_long = {}, 0, is_long
        for start in range(cached, len(tokens), _PROMPT_TOKENS_AT_ONCE):
            batch = batcher.continuation(
                engine.embeddings, tokens[start : start + _PROMPT_TOKENS_AT_ONCE], start, is_long
            )
            logits = engine.backend.logits(batch, cache)[0]
        if not np.isfinite(logits).all():
            raise not_finite(engine)
        # The largest of the logits plus Gumbel noise is a sample of their softmax.
        token = int(np.argmax(logits + temperature * random.gumbel(size=len(logits)) if temperature else logits))
        if token in stops:
            return
        cached = len(tokens)
        tokens.append(token)
        yield token


def as_text(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterator[int]) -> Iterator[str]:
    """Each new piece of text. A character that spans several tokens waits until it is whole."""
    window = list(prompt[-_CONTEXT_FOR_SPACING:])
    shown = len(window)
    for token in tokens:
        window.append(token)
        before, text = tokenizer.decode(window[:shown]), tokenizer.decode(window)
        if not text.endswith("\ufffd"):
            yield text[len(before) :]
            window = window[shown:] if text.strip() != before.strip() else window
            shown = len(window)
    if shown < len(window):
        yield tokenizer.decode(window)[len(tokenizer.decode(window[:shown])) :]


def not_finite(engine: Engine) -> MacftError:
    return MacftError(f"The model's output is not finite in {engine.device.dtype}. Try machine.dtype=float32.")

"""What `macft.load` returns."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

import numpy as np

from macft.adapters.source import refuse_untrained
from macft.backends.decoding.sampling import Sampling
from macft.data.examples import ExampleBuilder
from macft.errors import MacftError
from macft.inference import embedding, evaluation
from macft.inference.answers import in_order, streamed
from macft.inference.runner import Prompt, Runner
from macft.notices import said_once
from macft.tasks.classifier import Classifier
from macft.tasks.labelled import pooled_texts
from macft.tasks.scorers import open_scorer
from macft.tasks.user_functions import Function

Stop = str | Sequence[str]


class Model:
    """A base model with its adapter, if it has one. The weights load on first use."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def generate(
        self, prompt: Prompt, *, max_tokens: int = 256, temperature: float = 0.0, seed: int | None = None,
        top_p: float = 1.0, top_k: int = 0, stop: Stop = (), tools: Any = None,
    ) -> str:  # fmt: skip
        """Answers a text or a list of messages. A temperature of 0 always takes the likeliest token."""
        return "".join(self._stream(prompt, _sampling(max_tokens, temperature, seed, top_p, top_k, stop), tools))

    def stream(
        self, prompt: Prompt, *, max_tokens: int = 256, temperature: float = 0.0, seed: int | None = None,
        top_p: float = 1.0, top_k: int = 0, stop: Stop = (), tools: Any = None,
    ) -> Iterator[str]:  # fmt: skip
        """`generate`, piece by piece."""
        return self._stream(prompt, _sampling(max_tokens, temperature, seed, top_p, top_k, stop), tools)

    def generate_all(
        self, prompts: Iterable[Prompt], *, max_tokens: int = 256, temperature: float = 0.0, seed: int | None = None,
        top_p: float = 1.0, top_k: int = 0, stop: Stop = (), tools: Any = None,
    ) -> list[str]:  # fmt: skip
        """What `generate` gives for each prompt, computed in batches."""
        runner, sampling = self._runner, _sampling(max_tokens, temperature, seed, top_p, top_k, stop)
        runner.require_lm_head()
        self._refuse_untrained()
        if isinstance(prompts, str | os.PathLike):
            raise MacftError("generate_all takes a list of prompts. For a single one, use generate.")
        if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):
            raise MacftError("generate_all takes a list of prompts, and this is a table. Give one of its columns.")
        answers = []
        with said_once():
            for number, prompt in enumerate(prompts, 1):
                try:
                    answers.append(runner.answer(runner.prompt_tokens(prompt, tools), sampling))
                except MacftError as error:
                    raise MacftError(f"Prompt {number}: {error}") from None
        return [answer.text for answer in in_order(runner.engine, answers)] if answers else []

    def predict(self, texts: Any) -> list[dict[str, Any]]:
        """For each text, its `label` (or `labels`) and the `scores` of all labels. An empty text has None for these."""
        runner, task = self._runner, self._runner.task
        if not isinstance(task, Classifier):
            raise MacftError("This model has no classifier head, so it cannot predict labels. Use generate.")
        self._refuse_untrained()
        reading, builder, given = runner.reading(), ExampleBuilder(), runner.texts(texts)
        filled = given.filled("no label")
        for place, tokens in zip(
            filled, pooled_texts(reading, [given.texts[place] for place in filled], runner.source.metadata.pad_token_id)
        ):
            builder.add(place, tokens)
        reading.announce()
        logits = runner.results(builder.build()) if filled else np.zeros((0, len(task.labels)))
        found = dict(zip(filled, zip(task.probabilities(logits).tolist(), task.decide(logits))))
        predictions = []
        for place in range(len(given.texts)):
            scores, marks = found.get(place, ([None] * len(task.labels), ()))
            names = [label for label, applies in zip(task.labels, marks) if applies]
            chosen: dict[str, Any] = {"label": next(iter(names), None)} if task.is_single_label else {"labels": names}
            predictions.append(chosen | {"scores": dict(zip(task.labels, scores))})
        return predictions

    def embed(self, texts: Any, *, tuned: bool = True) -> np.ndarray:
        """[texts, hidden size]. A row with both `word` and `text` gives that word's embedding within the text."""
        runner = self._runner
        if tuned:
            self._refuse_untrained()
        reading, given = runner.reading(), runner.texts(texts)
        filled = given.filled("a vector of NaN")
        vectors = np.full((len(given.texts), runner.source.model.architecture.hidden_size), np.nan, np.float32)
        if filled:
            with nullcontext() if tuned else runner.untuned():
                vectors[filled] = runner.finite(embedding.embed(runner.engine, reading, given, filled))
        reading.announce()
        return vectors

    def evaluate(
        self, data: Any = None, *, score: str | Function | None = None, max_tokens: int = 256, tuned: bool = True
    ) -> dict[str, Any]:
        """Scores a file or rows, or by default the rows that the run held out. With `score`, also their answers."""
        scorer = None if score is None else open_scorer(score)
        return evaluation.evaluate(self._runner, data, scorer, Sampling(max_tokens).max_tokens, not tuned)

    def close(self) -> None:
        """Frees the weights."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refuse_untrained(self) -> None:
        source = self._runner.source
        refuse_untrained(source.folder or source.model.files.folder)

    def _stream(self, prompt: Prompt, sampling: Sampling, tools: Any) -> Iterator[str]:
        runner = self._runner
        runner.require_lm_head()
        self._refuse_untrained()
        answer = runner.answer(runner.prompt_tokens(prompt, tools), sampling)
        return streamed(runner.engine, answer)


def _sampling(max_tokens: int, temperature: float, seed: int | None, top_p: float, top_k: int, stop: Stop) -> Sampling:
    return Sampling(
        max_tokens, temperature, seed, top_p, top_k, (stop,) if isinstance(stop, str) else tuple(stop or ())
    )

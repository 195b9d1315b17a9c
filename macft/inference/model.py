"""The object that `macft.load` returns."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from macft.adapters.run_results import refuse_untrained
from macft.backends.decoding.sampling import Sampling
from macft.errors import MacftError, counted, listing
from macft.inference.abstention import check_min_confidence, with_abstentions
from macft.inference.audit import audit, data_to_audit
from macft.inference.classification import Prediction, predict
from macft.inference.embedding import embed_texts
from macft.inference.evaluation.evaluate import evaluate
from macft.inference.generation.generator import generate_in_order, stream_text
from macft.inference.reranking import rerank
from macft.inference.session import InferenceSession, Prompt, Tools
from macft.inference.structured.schemas import read_schema
from macft.json_types import JsonObject
from macft.notices import notice, said_once
from macft.tasks.scoring.scorers import open_scorer
from macft.tasks.scoring.user_functions import ScorerFunction

Stop = str | Sequence[str] | None
"""One stop string, or several."""
Images = object
"""An image or a list of them, each a path, a data URL, a file's bytes, a Pillow image or a NumPy array."""
Schema = object
"""A JSON Schema that every answer is to fit: a dict, a Pydantic class, JSON text or the path of a file."""


class Model:
    """A base model with its adapter, if it has one. The weights load on first use."""

    def __init__(self, session: InferenceSession, result_type: type[JsonObject] = dict) -> None:
        """`evaluate` returns a `result_type`, so that the Python API's can show as a table in a notebook."""
        self._session = session
        self._result_type = result_type

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        seed: int | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: Stop = (),
        tools: Tools = None,
        images: Images = None,
        schema: Schema = None,
    ) -> str:
        """Returns the completion of a text or a list of messages. A temperature of 0 is greedy decoding."""
        sampling = Sampling(
            max_tokens, temperature, seed, top_p, top_k, _stop_strings(stop), schema=_answer_schema(schema, tools)
        )
        return "".join(self._stream(prompt, sampling, tools, images))

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        seed: int | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: Stop = (),
        tools: Tools = None,
        images: Images = None,
        schema: Schema = None,
    ) -> Iterator[str]:
        """Yields the text that `generate` returns, piece by piece."""
        sampling = Sampling(
            max_tokens, temperature, seed, top_p, top_k, _stop_strings(stop), schema=_answer_schema(schema, tools)
        )
        return self._stream(prompt, sampling, tools, images)

    def generate_all(
        self,
        prompts: Iterable[Prompt],
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        seed: int | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: Stop = (),
        tools: Tools = None,
        images: Iterable[Images] | None = None,
        schema: Schema = None,
    ) -> list[str]:
        """Returns what `generate` does for each prompt, computed in batches. `images` has an entry for each prompt."""
        session = self._session
        sampling = Sampling(
            max_tokens, temperature, seed, top_p, top_k, _stop_strings(stop), schema=_answer_schema(schema, tools)
        )
        session.require_lm_head()
        self._refuse_untrained()
        if isinstance(prompts, str | os.PathLike):
            raise MacftError("generate_all takes a list of prompts. For a single one, use generate.")
        if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):
            raise MacftError("generate_all takes a list of prompts, and this is a table. Give one of its columns.")

        prompts = list(prompts)
        images_by_prompt = _images_by_prompt(images, len(prompts))

        completions = []
        with said_once():
            for number, (prompt, prompt_images) in enumerate(zip(prompts, images_by_prompt), 1):
                try:
                    tokens = session.read_prompt(prompt, tools, prompt_images)
                    completions.append(session.completion_of(tokens, sampling))
                except MacftError as error:
                    raise MacftError(f"Prompt {number}: {error}") from None
        if not completions:
            return []  # Without loading the weights.
        finished = list(generate_in_order(session.engine, completions))
        unfinished = [str(number) for number, answer in enumerate(finished, 1) if answer.finish_reason == "length"]
        if unfinished and schema is not None:
            notice(f"The JSON was not finished within {max_tokens:,} tokens for prompt {listing(unfinished)}.")
        return [session.text_of(completion) for completion in finished]

    def predict(self, texts: object, *, min_confidence: float | None = None) -> list[Prediction]:
        """Classifies a text, a list of texts or rows, a table or a file.

        Each text gets its `label` (or `labels`) and the `scores` of all labels. An empty text has None for these.
        A label comes with its `confidence`, and is withheld below `min_confidence`.
        A regression model gives a `value`, or `values` by target. A model for pairs takes tuples of two texts.
        A model for images takes them in the place of texts, or in a column of the rows.
        """
        if not self._session.task.output.has_classifier_head:
            instead = "generate" if self._session.source.has_lm_head else "embed"
            raise MacftError(f"This model has no classifier head, so it cannot predict labels. Use {instead}.")
        self._refuse_untrained()
        task = self._session.task
        check_min_confidence(task, min_confidence)
        return with_abstentions(task, predict(self._session, texts), min_confidence)

    def rerank(self, query: str, texts: Iterable[str], *, top_n: int | None = None) -> list[JsonObject]:
        """Sorts texts by how well they answer a query, and returns all or the best `top_n`.

        Each has its `index` in `texts`, its `score` and its `text`. An empty text comes last, with None for a score.
        """
        self._refuse_untrained()
        return rerank(self._session, query, texts, top_n)

    def embed(self, texts: object, *, tuned: bool = True, prompt_name: str | None = None) -> np.ndarray:
        """Returns the embeddings of a text, a list of texts or rows, a table or a file: (texts, dimensions).

        An embedding model gives what sentence-transformers does, with its prompt `prompt_name`, such as `query` or
        `document`. A row with both `word` and `text` gives that word's embedding within the text.
        """
        if tuned:
            self._refuse_untrained()
        return embed_texts(self._session, texts, prompt_name, tuned=tuned)

    def evaluate(
        self,
        data: object = None,
        *,
        score: str | ScorerFunction | None = None,
        max_tokens: int = 256,
        tuned: bool = True,
        schema: Schema = None,
    ) -> JsonObject:
        """Scores a file or rows, or by default the rows that the run held out. With `score`, also their completions.

        Returns what `macft eval --json` prints: the task's metrics by name, `rows` and `interval`.
        """
        scorer = None if score is None else open_scorer(score)
        Sampling(max_tokens)  # Checks the value before any weights are loaded.
        evaluation = evaluate(self._session, data, scorer, max_tokens, untuned=not tuned, schema=read_schema(schema))
        return self._result_type(evaluation.as_json())

    def audit(self, data: object = None) -> JsonObject:
        """Ranks a file or rows, or by default the run's own data, by how likely each label is to be wrong.

        Returns what `macft audit --json` prints: all the `rows`, and how many are `likely_wrong`.
        """
        self._refuse_untrained()
        parts = data_to_audit(self._session, data)
        return audit(self._session, parts, is_runs_own=data is None).as_json()

    def close(self) -> None:
        """Frees the weights."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refuse_untrained(self) -> None:
        source = self._session.source
        refuse_untrained(source.folder or source.model.files.folder)

    def _stream(self, prompt: Prompt, sampling: Sampling, tools: Tools, images: Images) -> Iterator[str]:
        session = self._session
        session.require_lm_head()
        self._refuse_untrained()
        completion = session.completion_of(session.read_prompt(prompt, tools, _as_list(images)), sampling)
        return stream_text(session.engine, completion, session.text_of)


def _as_list(images: Images) -> list[object]:
    if images is None:
        return []
    if isinstance(images, list | tuple):
        return list(images)
    return [images]


def _images_by_prompt(images: Iterable[Images] | None, prompt_count: int) -> list[list[object]]:
    if images is None:
        return [[]] * prompt_count
    entries = [images] if isinstance(images, str | bytes) or not isinstance(images, Iterable) else list(images)
    if len(entries) != prompt_count:
        raise MacftError(
            f"images needs an entry for each prompt: an image, a list of them, or None. There are "
            f"{counted(prompt_count, 'prompt')} and {len(entries):,} in images."
        )
    return [_as_list(entry) for entry in entries]


def _answer_schema(schema: Schema, tools: Tools) -> str | None:
    if schema is not None and tools:
        raise MacftError("A schema leaves no room for a tool call. Give either schema or tools.")
    return read_schema(schema)


def _stop_strings(stop: Stop) -> tuple[str, ...]:
    if isinstance(stop, str):
        return (stop,)
    return tuple(stop or ())

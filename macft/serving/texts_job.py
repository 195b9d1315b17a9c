"""The work of a request to /v1/embeddings, /v1/classify or /v1/rerank: one result for each text or pair."""

from collections.abc import Iterable, Sequence

import numpy as np

from macft.data.images.references import is_data_url
from macft.data.reading.rows import BadRow, SkipRow, is_missing
from macft.data.reading.text_pairs import TextInput, TextPair, character_count
from macft.data.reading.texts_with_images import TextWithImages, join_text_and_images
from macft.errors import MacftError
from macft.inference.classification import Prediction
from macft.inference.embedding import check_prompt_name, embedding_size
from macft.inference.reranking import require_reranker
from macft.inference.session import InferenceSession
from macft.serving.errors import ApiError
from macft.serving.jobs import Job, check_characters, check_images, check_length
from macft.serving.schemas import EmbeddingsBody, ImageInput, Pair, RerankBody, TextsBody
from macft.tasks.common.pooled_texts import PooledTextEncoder
from macft.tasks.common.row_reader import RowReader
from macft.tasks.common.text_inputs import InputEncoder

TextResult = np.ndarray | Prediction
"""A text's embedding, (dimensions,), or its prediction as `Model.predict` gives it."""


class TextsJob(Job[list[TextResult]]):
    """Its only state is the list of results. To rerank, each document is paired with the query."""

    def __init__(self, body: TextsBody, address: str) -> None:
        super().__init__(body, address)
        self.body = body
        self.texts: list[TextInput] = []
        self.lengths: list[int] = []
        """The number of tokens that the model reads of each text."""
        self.is_truncated: list[bool] = []
        self.results: list[TextResult] = []
        """The results of the first texts, as far as the worker has come."""

    @property
    def is_embedding(self) -> bool:
        """Whether the request asks for embeddings, and not for labels."""
        return isinstance(self.body, EmbeddingsBody)

    @property
    def prompt_name(self) -> str | None:
        if isinstance(self.body, EmbeddingsBody):
            return self.body.prompt_name
        return None

    def begin(self, session: InferenceSession) -> None:
        """Checks the texts and counts their tokens.

        A text that is too long is truncated, except to tag it, or to embed it with a model that has no length limit.
        """
        self._check_model(session)
        self.texts = _input_texts(self.body, session)
        self._check_pairs(session)
        reads_in_windows = session.data.tags_words and not self.is_embedding
        if not reads_in_windows:
            check_characters(session, max(map(character_count, self.texts)))

        reader = session.data.row_reader()
        if session.source.metadata.sentence_modules:
            self._count_pooled_tokens(reader)
            return
        max_length = reader.max_length
        encoder = InputEncoder(reader)
        lengths = [encoder.full_length(texts) for texts in encoder.encode_texts(self.texts)]
        if self.is_embedding:
            check_length(max(lengths), max_length)
        if reads_in_windows:
            max_length = max(lengths)
        self.lengths = [min(length, max_length) for length in lengths]
        self.prompt_tokens = sum(self.lengths)
        self.is_truncated = [length > max_length for length in lengths]

    def _count_pooled_tokens(self, reader: RowReader) -> None:
        encoder = PooledTextEncoder(reader)
        prompt = encoder.modules.prompt(self.prompt_name)
        for text in self.texts:
            cut_before = len(reader.cut)
            (tokens,) = encoder.encode([str(text)], prompt)
            self.lengths.append(len(tokens.ids))
            self.is_truncated.append(len(reader.cut) > cut_before)
        self.prompt_tokens = sum(self.lengths)

    def next_texts(self, count: int) -> list[TextInput]:
        """Returns up to `count` of the texts that have no result yet."""
        start = len(self.results)
        return self.texts[start : start + count]

    def _check_model(self, session: InferenceSession) -> None:
        if isinstance(self.body, EmbeddingsBody):
            size = embedding_size(session)
            if self.body.dimensions not in (None, size):
                raise ApiError(400, f"This model's embeddings have {size:,} dimensions.", param="dimensions")
            try:
                check_prompt_name(session, self.prompt_name)
            except MacftError as error:
                raise ApiError(400, str(error), param="prompt_name") from None
        elif isinstance(self.body, RerankBody):
            try:
                require_reranker(session)
            except MacftError as error:
                raise ApiError(400, str(error), param="model") from None
        elif not session.source.metadata.labels:
            raise ApiError(400, f"The model {self.model_id} is not a classifier.", param="model")

    def _check_pairs(self, session: InferenceSession) -> None:
        """Refuses the wrong kind of input here, since in a batch it would fail other clients' requests too."""
        has_pairs = isinstance(self.texts[0], TextPair)
        if self.is_embedding or session.data.takes_pairs in (None, has_pairs):
            return
        if has_pairs:
            raise ApiError(400, f"The model {self.model_id} takes single texts, and not pairs.", param="input")
        raise ApiError(400, f'The model {self.model_id} takes pairs of texts, such as [["a", "b"]].', param="input")


def _input_texts(body: TextsBody, session: InferenceSession) -> list[TextInput]:
    """Returns a request's texts or pairs, and refuses token ids and empty texts."""
    if isinstance(body, RerankBody):
        _refuse_empty([body.query], "The query", "query")
        _refuse_empty(body.texts, "A document", "documents")
        return [TextPair(body.query, text) for text in body.texts]
    items: Sequence[object] = body.input if isinstance(body.input, list) else [body.input]
    if not isinstance(body, EmbeddingsBody) and session.data.judges_images:
        items = [ImageInput(image=item) if is_data_url(item) else item for item in items]
    images = [image for item in items if isinstance(item, ImageInput) for image in item.images]
    check_images(session, images, "input")
    inputs = [_as_text_input(item, session) for item in items]
    for item in inputs:
        _refuse_empty(item if isinstance(item, TextPair) else [item], "An input", "input")
    return inputs


def _read_images(item: ImageInput, session: InferenceSession) -> TextWithImages:
    if not session.data.judges_images:
        raise ApiError(400, "This model classifies texts, and reads no images.", param="input")
    check_characters(session, len(item.text))
    try:
        return join_text_and_images(
            item.text, item.images, None, session.data.prompt_images, session.data.row_reader().max_length
        )
    except (SkipRow, BadRow) as problem:
        raise ApiError(400, f"Cannot use this input: {problem}.", param="input") from None


def _as_text_input(item: object, session: InferenceSession) -> TextInput:
    if isinstance(item, ImageInput):
        return _read_images(item, session)
    if isinstance(item, str):
        return item
    if isinstance(item, Pair):
        return TextPair(item.text, item.text_pair)
    if isinstance(item, tuple):
        return TextPair(*item)
    raise ApiError(
        400,
        "Send the input as text. Token ids are usually those of OpenAI's vocabulary, and not of this model's. "
        "In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False.",
        param="input",
    )


def _refuse_empty(texts: Iterable[object], subject: str, param: str) -> None:
    if any(map(is_missing, texts)):
        raise ApiError(400, f"{subject} is empty.", param=param)

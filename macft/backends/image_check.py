"""The check that a library's text model takes an image's features as macft gives them. It needs no vision tower.

A release that scaled its embeddings otherwise, or dropped an argument that it does not know, would raise no error.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from macft.backends.load_spec import LoadSpec
from macft.backends.model_runner import ModelRunner
from macft.data.batching.batches import Batcher
from macft.data.examples import ExampleBuilder, Tokens
from macft.data.images.record import ImageRecord
from macft.models.embeddings import Embeddings

_TEXT = [5, 6, 7]
_GRID = (2, 3)


@dataclass(frozen=True)
class _FixedFeatures:
    """An `ImageFeatures` that gives the same for any image."""

    features: np.ndarray
    is_trained: bool = False

    def get(self, image: ImageRecord) -> np.ndarray:
        return self.features

    def add_gradient(self, image: ImageRecord, grad: np.ndarray) -> None:
        raise AssertionError("the check takes no gradient")


def find_image_problem(
    load_spec: LoadSpec, model_runner: ModelRunner, differ: Callable[[np.ndarray, np.ndarray], bool]
) -> str | None:
    """Describes the first way in which the model mistreats an image. `differ` compares beyond rounding."""
    spec = load_spec.weights.spec
    vision = spec.vision
    assert vision
    embeddings = Embeddings(load_spec.weights)

    def hidden_states(middle: list[int], features: np.ndarray, image: ImageRecord | None = None) -> np.ndarray:
        token_ids = [*_TEXT, *middle, *_TEXT]
        tokens = Tokens(token_ids, bytearray([1] * len(token_ids)))
        if image:
            tokens.prefix_keys = [*_TEXT, *image.keys, *_TEXT]
            tokens.images = (image,)
        builder = ExampleBuilder()
        builder.add(0, tokens)
        batcher = Batcher(spec, 0, image_features=_FixedFeatures(features))
        batch = batcher.fill(batcher.arrange(builder.build(), [0]), embeddings, None)
        return model_runner.hidden_states(batch)[: len(token_ids)]

    def with_image(features: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
        image = ImageRecord("0" * 64, len(features), grid, pixel_inputs=dict)
        return hidden_states([vision.image_token_id] * len(features), features, image)

    # An image of one token, whose feature is a token's embedding, is that token.
    token = embeddings.token_under_images
    rows = embeddings(np.array([token]))
    as_token = np.zeros((1, 1 + vision.deepstack_layers, spec.hidden_size), np.float32)
    as_token[0, 0] = rows.matrices[0][rows.row_indices[0]].astype(np.float32) * vision.embedding_scale
    has_trained_row = token in load_spec.adapter.tokens
    if not has_trained_row and differ(with_image(as_token, (1, 1)), hidden_states([token], as_token)):
        return "an image's features do not take the place of its tokens' embeddings"

    features = np.random.default_rng(0).normal(size=(np.prod(_GRID), *as_token.shape[1:])).astype(np.float32)
    usual = with_image(features, _GRID)
    if vision.mrope_section and np.array_equal(usual, with_image(features, _GRID[::-1])):
        return "it ignores the rows and columns of an image's tokens"
    features[:, 1:] = 0
    if vision.deepstack_layers and np.array_equal(usual, with_image(features, _GRID)):
        return "it ignores an image's deepstack features"
    return None

"""What a vision tower adds to a run's memory, disk space and time, and what a run would be with smaller images."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from macft.backends.devices import Device
from macft.backends.memory_model import FLOAT32_BYTES, BatchShape, TowerPass
from macft.backends.registry import backend_of
from macft.data.examples import Examples
from macft.data.images.record import ImageRecord, ImageTable, index_in_image, is_image_key
from macft.files import MIB
from macft.models.spec import ModelSpec
from macft.models.vision.shapes import CHANNELS

RECENT_FEATURES_BYTES = 128 * MIB
"""The most that the host holds of features which are not on disk."""

# One image is being encoded while the next is preprocessed, which takes a few copies of it.
_COPIES_OF_PIXELS = 5
# Beside the optimizer's, the tower has its LoRA's values and their gradient, which is copied to the optimizer.
_COPIES_OF_TOWER_LORA = 3


@dataclass(frozen=True)
class ImageWork:
    """The work of a run's vision tower."""

    spec: ModelSpec
    images: tuple[ImageRecord, ...]
    """The distinct images that the run reads."""
    trained_parameters: int
    """The size of the LoRA on the tower, or 0 if that is frozen."""
    trained_images: float
    """The images in all steps together, each counted once for a step. Only an adapted tower encodes them all."""
    evaluated_images: int
    """The same, for all evaluations."""
    ranks: int
    """The number of ranks that divide the images among them."""

    @property
    def is_trained(self) -> bool:
        return self.trained_parameters > 0

    @cached_property
    def most_tokens(self) -> int:
        """The tokens of the largest image."""
        return max(image.token_count for image in self.images)

    @cached_property
    def most_patches(self) -> int:
        """The patches of the largest tile."""
        return max(math.prod(image.grid) for image in self.images) * self._patches_in_a_token

    @property
    def _patches_in_a_token(self) -> int:
        assert self.spec.vision
        return self.spec.vision.merge_size**2

    # Memory and disk space.

    def weight_bytes(self, device: Device) -> int:
        lora = _COPIES_OF_TOWER_LORA * FLOAT32_BYTES * self.trained_parameters
        return self.spec.tower_shapes.parameters * device.activation_bytes + lora

    def working_bytes(self, device: Device, recomputes: bool) -> int:
        """Counts the arrays that the largest tile needs on its way through the tower, and back if that is adapted."""
        tower_pass = TowerPass(self.spec.tower_shapes, self.most_patches, self.is_trained, recomputes)
        size = backend_of(device).memory_model.tower_bytes(device, tower_pass)
        if device.peak_is_resident_size:
            size += self._host_bytes()
        return size

    def feature_bytes(self, device: Device) -> int:
        """Counts all the images' features."""
        return self._total_tokens * self._values_in_a_token * device.activation_bytes

    def micro_batch_bytes(self, device: Device, batch: BatchShape) -> int:
        """Counts the features that a micro-batch holds, with their gradient if the tower is adapted."""
        assert self.spec.vision
        if not batch.image_tokens:
            return 0
        # On a Mac's GPU, the host's array and the device's lie in the same memory. torch on a CPU has only one.
        copies = 2 if device.kind in ("gpu", "mps") else 1
        if self.is_trained:
            copies *= 2
        # Each deepstack layer's features are spread over an array like the hidden states.
        deepstack = self.spec.vision.deepstack_layers * batch.hidden_state_bytes(self.spec, device)
        return copies * self.float32_bytes(batch.image_tokens) + deepstack

    def float32_bytes(self, image_tokens: int) -> int:
        """Counts the features of so many tokens, as a micro-batch or a gradient has them."""
        return FLOAT32_BYTES * image_tokens * self._values_in_a_token

    def _host_bytes(self) -> int:
        assert self.spec.vision
        frames = getattr(self.spec.vision.config, "temporal_patch_size", 1)
        values_in_a_patch = frames * CHANNELS * self.spec.vision.patch_size**2
        pixel_values = self.most_tokens * self._patches_in_a_token * values_in_a_patch
        size = _COPIES_OF_PIXELS * FLOAT32_BYTES * pixel_values
        if self.is_trained:
            size += min(RECENT_FEATURES_BYTES, self.float32_bytes(self._total_tokens))
        return size

    @cached_property
    def _total_tokens(self) -> int:
        return sum(image.token_count for image in self.images)

    @property
    def _values_in_a_token(self) -> int:
        assert self.spec.vision
        return (1 + self.spec.vision.deepstack_layers) * self.spec.hidden_size

    # Time.

    @property
    def operations(self) -> float:
        """Roughly, the floating-point operations of the whole run."""
        passes = 4 * self.trained_images if self.is_trained else len(self.images)
        linear, attention = self.mean_multiply_adds()
        return passes * (2 * linear + 4 * attention)

    def mean_multiply_adds(self) -> tuple[float, float]:
        """Returns an average image's multiply-adds in linear layers, and its query-key pairs times the query size."""
        shapes = self.spec.tower_shapes
        for_a_patch = len(shapes.blocks) * sum(map(math.prod, shapes.linears_in_a_block.values()))
        for_a_token = sum(map(math.prod, shapes.linears.values())) - for_a_patch
        linear = self._total_tokens * (for_a_patch * self._patches_in_a_token + for_a_token)

        token_pairs = sum(image.token_count * math.prod(image.grid) for image in self.images)
        query_size = len(shapes.blocks) * shapes.num_attention_heads * shapes.head_dim
        attention = token_pairs * self._patches_in_a_token**2 * query_size
        return linear / len(self.images), attention / len(self.images)

    # Smaller images.

    def resized(self, image_size: int) -> "ImageWork | None":
        """Returns the work with this `data.image_size`, or None if that would not take fewer tokens.

        Its records keep their digests, and serve only for planning.
        """
        assert self.images[0].processor
        layout = cache(replace(self.images[0].processor, image_size=image_size).layout)
        images = []
        for image in self.images:
            try:
                smaller = layout(*image.size)
            except ValueError:  # It is too narrow to be made so small.
                return None
            if smaller.token_count > image.token_count:
                return None
            images.append(replace(image, token_count=smaller.token_count, grid=smaller.grid))
        resized = replace(self, images=tuple(images))
        return resized if resized._total_tokens < self._total_tokens else None

    def shortened(self, examples: Examples) -> Examples:
        """Returns the examples with only as many placeholder tokens as these images have, for a `resized` work."""
        if examples.images is None:
            return examples
        by_digest = {image.digest: image for image in self.images}
        images = sorted((by_digest.get(image.digest, image) for image in examples.images), key=_first_key)
        first_keys = np.array([image.first_key for image in images])
        token_counts = np.array([image.token_count for image in images])

        keys = examples.keys
        owners = np.searchsorted(first_keys, keys, side="right") - 1
        is_kept = ~is_image_key(keys) | (index_in_image(keys) < token_counts[owners])
        kept_before = np.concatenate([[0], np.cumsum(is_kept)])
        return Examples(
            examples.tokens[is_kept],
            examples.loss_mask[is_kept],
            kept_before[examples.offsets],
            examples.rows,
            prefix_keys=keys[is_kept],
            images=ImageTable(images),
        )


def _first_key(image: ImageRecord) -> int:
    return image.first_key


def images_in(examples: Examples, indices: list[int]) -> list[ImageRecord]:
    """Returns the distinct images of some examples."""
    if examples.images is None:
        return []
    keys = [examples.keys[span] for index in indices for span in examples.spans(index)]
    return examples.images.used_in(np.concatenate(keys))

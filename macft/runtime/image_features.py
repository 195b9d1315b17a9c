"""`ImageEncoder`: gives images' features from memory, from disk or from the tower, and takes their gradients back."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import numpy as np

from macft.adapters.adapter import Adapter, Tensors
from macft.backends import host_memory
from macft.backends.devices import Device
from macft.backends.load_spec import LoadSpec
from macft.backends.process_group import ProcessGroup, SingleProcess, all_gather
from macft.backends.registry import backend_of
from macft.backends.tower import Tower, fuses_attention
from macft.checksums import checksum
from macft.data.images.record import ImageRecord
from macft.errors import MacftError, counted, first_line
from macft.files import readable
from macft.models.vision.tiles import Tile, tiles_of
from macft.models.vision.weights import tower_checksum
from macft.models.weights.dtypes import numpy_dtype
from macft.models.weights.store import Weights
from macft.notices import say, tracked
from macft.planning.images import RECENT_FEATURES_BYTES
from macft.runtime.feature_store import FeatureStore

_ARITHMETIC_VERSION = 1  # Raise it with any change to a tower's output, so that stored features are not taken for it.
_MAX_CAUSE_LENGTH = 100


class ImageEncoder:
    """The `ImageFeatures` of one model on one device. It loads the tower only when an image has to be encoded.

    A frozen tower's features go to disk only through `prepare`, which is for data sets. Others, such as those of a
    server's requests or of an adapted tower, stay in memory for a while.
    """

    def __init__(self, weights: Weights, adapter: Adapter, device: Device) -> None:
        vision = weights.spec.vision
        assert vision
        self._vision = vision
        self._weights = weights
        self._device = device
        self._adapter = adapter.on_tower(weights.spec)
        self._tower: Tower | None = None
        self._open_store: FeatureStore | None = None
        self._recent: dict[str, np.ndarray] = {}
        """Features by their image's digest, with the last one used at the end."""
        self._recent_bytes = 0
        self._overflowed: set[str] = set()
        """The digests of the images whose frozen features `prepare` found not to be finite, and did not store."""
        self._feature_grads: dict[ImageRecord, np.ndarray] = {}
        self._prepared_alone: Sequence[ImageRecord] = ()
        self.peak_alone = 0
        """The peak memory in bytes of `prepare_alone`."""

    @property
    def is_trained(self) -> bool:
        """Whether the tower is adapted, so that the features change with each step and need their gradient."""
        return bool(self._adapter.scales)

    def set_device(self, device: Device) -> None:
        """Follows a change of the device, while no text model is loaded. A new dtype calls for new features."""
        has_same_dtype = device.activation_dtype == self._device.activation_dtype
        self.unload_tower()
        self._device = device
        if not has_same_dtype:
            self.close()
            self.prepare_alone(self._prepared_alone, SingleProcess())

    def set_adapter(self, adapter: Adapter) -> None:
        """Takes the adapter's part on the tower, with the values that it has now."""
        on_tower = adapter.on_tower(self._weights.spec)
        if not self.is_trained and not on_tower.scales:
            return
        self._adapter = on_tower
        self._forget_recent()
        if self._tower:
            self._tower.set_adapter(on_tower)

    # Features.

    def get(self, image: ImageRecord) -> np.ndarray:
        """Returns (tokens, 1 + deepstack_layers, hidden_size), in the device's dtype for activations."""
        features = self._recent.pop(image.digest, None)
        if features is not None:
            self._recent[image.digest] = features
            return features
        if not self.is_trained:
            if image.digest in self._overflowed:  # The plan has no room for loading the tower to find that again.
                shape = (image.token_count, *self._token_shape)
                return np.full(shape, np.nan, numpy_dtype(self._device.activation_dtype))
            features = self._store.read(image)
        if features is None:
            features = self._encode(self._tiles(image))
            self._remember(image, features)
        return features

    def prepare(self, images: Sequence[ImageRecord], after_each: Callable[[], None], *, is_alone: bool = False) -> None:
        """Encodes and stores the images that are not stored yet, and then frees the tower.

        An adapted tower has nothing to store. `after_each` is called after each image, and may raise.
        """
        if self.is_trained or not images:
            return
        missing = self._store.reserve(images)
        if not missing:
            return
        say(f"Encoding {counted(len(missing), 'image')}, once each.")
        # Another rank on this machine may have stored an image by the time that its turn comes.
        unstored = (image for image in tracked(missing, len(missing), "Images") if self._store.read(image) is None)
        try:
            self._load_tower(is_alone)
            for image, tiles in self._with_tiles(unstored):
                features = self._encode(tiles)
                if np.isfinite(features).all():
                    self._store.write(image, features)
                else:  # If float16 has overflowed, the engine goes on to a wider dtype when it reaches this image.
                    self._overflowed.add(image.digest)
                after_each()
        finally:
            self.unload_tower()

    def prepare_alone(self, images: Sequence[ImageRecord], process_group: ProcessGroup) -> None:
        """Does what `prepare` does before a text model is loaded, so that the two are never in memory together.

        Every rank must call it. Each begins at another place, so ranks that share a cache divide the work.
        """
        if not images:
            return
        self._prepared_alone = images
        start = len(images) * process_group.rank // process_group.size

        def after_each() -> None:
            assert self._tower
            self.peak_alone = max(self.peak_alone, self._tower.peak_memory())
            if self.peak_alone > self._device.budget:
                raise MemoryError(f"a peak of {readable(self.peak_alone)}")
            # The ranks meet after each image, so that none waits so long for the others that it gives up.
            all_gather(process_group, True)

        try:
            self.prepare([*images[start:], *images[:start]], after_each, is_alone=True)
        except (RuntimeError, MemoryError) as error:
            if not backend_of(self._device).is_out_of_memory(error):
                raise
            raise MacftError(
                f"The vision tower does not fit in {readable(self._device.budget)} on {self._device.description} "
                f"({first_line(error)[:_MAX_CAUSE_LENGTH]}). Lower data.image_size, or raise machine.memory."
            ) from None
        while all_gather(process_group, False).any():
            pass

    def unload_tower(self) -> None:
        """Frees the tower's weights. They are loaded again if an image has to be encoded."""
        if self._tower:
            self._tower.close()
            self._tower = None

    def close(self) -> None:
        self.unload_tower()
        self._forget_recent()
        self._overflowed = set()
        if self._open_store:
            self._open_store.close()
            self._open_store = None

    # Gradients.

    def add_gradient(self, image: ImageRecord, grad: np.ndarray) -> None:
        """Takes one micro-batch's gradient w.r.t. the image's features, in float32."""
        self._feature_grads[image] = self._feature_grads.get(image, 0) + grad

    def zero_grad(self) -> None:
        self._feature_grads = {}
        if self._tower:
            self._tower.take_gradient()

    def backward(self, after_each: Callable[[], None], *, recompute: bool) -> Tensors:
        """Carries the features' gradients back through the tower, once for each image, and returns LoRA's gradient.

        The result is empty if no image has had a gradient.
        """
        if not self._feature_grads:
            return {}
        tower = self._load_tower(is_alone=False)
        for image, tiles in self._with_tiles(iter(list(self._feature_grads))):
            tower.backward(tiles, self._feature_grads.pop(image), recompute=recompute)
            after_each()
        return tower.take_gradient()

    # The tower.

    def _load_tower(self, is_alone: bool) -> Tower:
        if self._tower is None:
            with host_memory.fewer_collections():
                tower_class = backend_of(self._device).tower_class()
            self._tower = tower_class(self._weights, self._device, is_alone)
            self._tower.set_adapter(self._adapter)
        return self._tower

    def _tiles(self, image: ImageRecord) -> list[Tile]:
        tiles = tiles_of(self._vision, image.pixel_inputs())
        num_patches = sum(tile.rows * tile.columns for tile in tiles)
        if num_patches != image.token_count * self._vision.merge_size**2:
            raise MacftError(
                f"The image processor of {self._weights.name} does not fit its vision tower: it cuts {image.name} into "
                f"{num_patches} patches for {image.token_count} tokens. Check its preprocessor_config.json."
            )
        return tiles

    def _with_tiles(self, images: Iterator[ImageRecord]) -> Iterator[tuple[ImageRecord, list[Tile]]]:
        """Yields each image with its tiles. A thread preprocesses the next image while the device works on this one."""
        with ThreadPoolExecutor(1) as pool:
            submitted = (pool.submit(lambda image: (image, self._tiles(image)), image) for image in images)
            current = next(submitted, None)
            while current:
                upcoming = next(submitted, None)
                yield current.result()
                current = upcoming

    def _encode(self, tiles: list[Tile]) -> np.ndarray:
        features = self._load_tower(is_alone=False).encode(tiles)
        return features.astype(numpy_dtype(self._device.activation_dtype), copy=False)

    def _remember(self, image: ImageRecord, features: np.ndarray) -> None:
        while self._recent and self._recent_bytes + features.nbytes > RECENT_FEATURES_BYTES:
            oldest = next(iter(self._recent))
            self._recent_bytes -= self._recent.pop(oldest).nbytes
        self._recent[image.digest] = features
        self._recent_bytes += features.nbytes

    def _forget_recent(self) -> None:
        self._recent = {}
        self._recent_bytes = 0

    @property
    def _token_shape(self) -> tuple[int, int]:
        return 1 + self._vision.deepstack_layers, self._weights.spec.hidden_size

    @property
    def _store(self) -> FeatureStore:
        """It is opened on first use, since its key takes a read of the tower's weights."""
        if self._open_store is None:
            dtype = numpy_dtype(self._device.activation_dtype)
            self._open_store = FeatureStore(self._store_key(), self._token_shape, dtype)
        return self._open_store

    def _store_key(self) -> str:
        """Devices round differently, so each has its own: a run's bits do not depend on what was run before it."""
        device = self._device
        libraries = [*backend_of(device).model_libraries, "transformers", "pillow"]
        key = [
            _ARITHMETIC_VERSION,
            tower_checksum(self._weights),
            [device.backend, device.kind, device.description, device.activation_dtype],
            fuses_attention(device, self._weights.spec.tower_shapes),
            {library: metadata.version(library) for library in libraries},
        ]
        return checksum(json.dumps(key).encode())


def open_image_encoder(load_spec: LoadSpec) -> ImageEncoder | None:
    """Returns the encoder for a model that has a vision tower, without loading or reading that."""
    if not load_spec.weights.spec.vision:
        return None
    return ImageEncoder(load_spec.weights, load_spec.adapter, load_spec.device)

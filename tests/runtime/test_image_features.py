"""The cache of a frozen tower's features."""

import os
from dataclasses import replace

import numpy as np
import pytest

from macft.backends.process_group import SingleProcess
from macft.errors import MacftError
from macft.files import GIB
from macft.runtime import feature_store
from macft.runtime.feature_store import LIMIT_VARIABLE, FeatureStore
from tests.support import towers
from tests.support.machines import TORCH

_TOKEN_SHAPE = (1, 8)


def stored_files():
    return sorted(feature_store.root().glob("*/*.features"))


def prepared(folder, images, **changes):
    encoder = towers.encoder(folder, TORCH, **changes)
    encoder.prepare_alone(images, SingleProcess())
    return encoder


def test_stored_features_need_no_tower(tiny_vision_model, tower_log):
    folder = tiny_vision_model()
    images = towers.records(folder)
    expected = [towers.encoder(folder, TORCH).get(image) for image in images]
    assert not stored_files()  # Only a data set's images are stored.
    prepared(folder, images).close()
    tower_log.clear()
    encoder = prepared(folder, images)
    for image, features in zip(images, expected):
        assert np.array_equal(encoder.get(image), features)
    assert tower_log == []


def test_other_weights_configs_and_dtypes_have_their_own_features(tiny_vision_model, tmp_path):
    folder = tiny_vision_model()
    images = towers.records(folder, 1)

    def with_change_in(part):
        def change(tensors):
            name = max(name for name in tensors if part in name)
            tensors[name].flat[-1] += 1
            return tensors

        return towers.with_tensors(folder, tmp_path / part, change)

    prepared(folder, images)
    prepared(with_change_in("text_model"), images)
    assert len(stored_files()) == 1
    prepared(with_change_in("connector"), images)
    prepared(tiny_vision_model(vision={"layer_norm_eps": 0.1}), images)
    prepared(folder, images, dtype="bfloat16")
    prepared(folder, images, adapter=towers.random_adapter(folder))  # An adapted tower stores nothing.
    assert len(stored_files()) == 4


@pytest.mark.parametrize("damage", ["cut", "flipped", "swapped"])
def test_a_damaged_file_is_encoded_again(tiny_vision_model, damage):
    folder = tiny_vision_model()
    images = towers.records(folder, 4)[::3]  # Two of one size.
    prepared(folder, images).close()
    path, other = stored_files()
    intact = path.read_bytes()
    damaged = {"cut": intact[:100], "flipped": bytes([intact[0] ^ 1]) + intact[1:], "swapped": other.read_bytes()}
    path.write_bytes(damaged[damage])
    prepared(folder, images).close()
    assert path.read_bytes() == intact


def test_features_that_overflow_need_no_tower_until_the_dtype_is_wider(tiny_vision_model, tower_log, tmp_path):
    def with_large_projector(tensors):
        return {name: values * 1e6 if "connector" in name else values for name, values in tensors.items()}

    folder = towers.with_tensors(tiny_vision_model(), tmp_path / "model", with_large_projector)
    (image,) = towers.records(folder, 1)
    encoder = prepared(folder, [image], dtype="float16")
    tower_log.clear()
    overflowed = encoder.get(image)
    assert not np.isfinite(overflowed).any()
    assert tower_log == []

    encoder.set_device(replace(encoder._device, upcasts=True))
    assert np.isfinite(encoder.get(image)).all()
    assert encoder.get(image).shape == overflowed.shape


def test_an_adapted_towers_features_follow_its_weights(tiny_vision_model):
    folder = tiny_vision_model()
    (image,) = towers.records(folder, 1)
    adapter = towers.random_adapter(folder)
    encoder = prepared(folder, [image])
    frozen = encoder.get(image)
    encoder.set_adapter(adapter)
    assert np.array_equal(encoder.get(image), towers.encoder(folder, TORCH, adapter).get(image))
    assert not np.allclose(encoder.get(image), frozen, atol=0.01)
    encoder.set_adapter(replace(adapter, tensors={}, scales={}))
    assert np.array_equal(encoder.get(image), frozen)


def test_features_in_memory_are_bounded(tiny_vision_model, tower_log, monkeypatch):
    folder = tiny_vision_model("gemma3")
    first, second, third = towers.records(folder, 3)
    encoder = towers.encoder(folder, TORCH)
    monkeypatch.setattr("macft.runtime.image_features.RECENT_FEATURES_BYTES", 2 * encoder.get(first).nbytes)
    for image in (second, first, third, first):
        encoder.get(image)
    assert tower_log.count("encode") == 3
    encoder.get(second)
    assert tower_log.count("encode") == 4


def fill(key, images):
    """Stores zeros for those of the images that lack features, and returns the store, still open."""
    store = FeatureStore(key * 32, _TOKEN_SHAPE, np.dtype(np.float32))
    for image in store.reserve(images):
        store.write(image, np.zeros((image.token_count, *_TOKEN_SHAPE)))
    return store


def test_the_cache_keeps_the_last_used_within_its_limit(tiny_vision_model, monkeypatch):
    images = [replace(image, token_count=1000) for image in towers.records(tiny_vision_model(), 6)]
    store = fill("a", images[:3])
    store.close()
    monkeypatch.setenv(LIMIT_VARIABLE, f"{3.5 * store.size(images[0]) / GIB:.12f}")
    users_file = feature_store.root() / ("a" * 32) / "notes.txt"
    users_file.write_text("mine")
    for path in (users_file, *stored_files()):
        os.utime(path, (0, 0))

    fill("a", images[:1]).close()
    fill("b", images[3:5]).close()
    assert {path.stem for path in stored_files()} == {images[index].digest for index in (0, 3, 4)}

    # A run may need more than the limit, for as long as it lasts.
    large_run = fill("c", images)
    assert all(large_run.read(image) is not None for image in images)
    large_run.close()
    assert len(stored_files()) == 3
    assert users_file.read_text() == "mine"


def test_another_process_keeps_the_features_that_it_uses(tiny_vision_model, monkeypatch):
    images = towers.records(tiny_vision_model())
    fill("a", images).close()
    (feature_store.root() / ("a" * 32) / f"in-use-by-{os.getppid()}").touch()
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    fill("b", images).close()
    assert {path.parent.name for path in stored_files()} == {"a" * 32}


def test_a_cache_that_cannot_be_written_is_done_without(tiny_vision_model, capsys):
    images = towers.records(tiny_vision_model())
    feature_store.root().write_text("a file is in the way")
    store = fill("a", images)
    assert "encoded at each start" in capsys.readouterr().err
    assert store.read(images[0]) is not None
    store.close()
    assert store.read(images[0]) is None


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "20GB")
    with pytest.raises(MacftError, match="must be a number of GiB"):
        feature_store.size_limit()

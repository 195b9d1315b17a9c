"""Hashes of prefixes, in integer arithmetic that gives the same result on every machine."""

import numpy as np


def prefix_hashes(keys: np.ndarray, seed: int) -> np.ndarray:
    """Hashes each prefix of `keys: (length,)` to an int32.

    Dropout that is drawn from these is the same under any split, sharing, backend or resume.
    """
    positions = np.arange(len(keys), dtype=np.uint64)
    token_hashes = _splitmix64((positions << np.uint64(32)) ^ keys.astype(np.uint64))
    prefix_sums = np.cumsum(token_hashes, dtype=np.uint64)
    seed_hash = _splitmix64(np.array([seed], np.uint64))
    high_bits = _splitmix64(prefix_sums ^ seed_hash) >> np.uint64(32)
    return high_bits.astype(np.uint32).view(np.int32)


def block_hashes(keys: np.ndarray) -> np.ndarray:
    """Hashes each block of `keys: (blocks, width)` to a uint64."""
    column_hashes = _splitmix64(np.arange(keys.shape[1], dtype=np.uint64))
    return _splitmix64(keys.astype(np.uint64) ^ column_hashes).sum(axis=1)


def _splitmix64(values: np.ndarray) -> np.ndarray:
    """Scrambles uint64 values with SplitMix64's finalizer."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))

"""The sample of training examples that a run stores, on which a quantized export is calibrated."""

from collections.abc import Iterable

import numpy as np

from macft.data.examples import ExampleBuilder, Examples, token_hash
from macft.files import MIB

# A sample ends at whichever of these it reaches first. Its tokens then take a little over 1 MB at most.
_MAX_SEQUENCES = 512
_MAX_TOKENS = 1 << 18
_MAX_IMAGE_BYTES = 64 * MIB  # The images' files are stored with it.


def training_sample(train: Examples, valid: Examples | None, seed: int) -> Examples:
    """Returns the sample that a run stores. See `random_sample`.

    Where a run validates on its very training rows, it has half of them, which leaves the other half for the check.
    """
    sample = random_sample(train, valid, seed)
    if len(sample):
        return sample
    sample = random_sample(train, None, seed)
    return sample.first(max(1, len(sample) // 2))


def random_sample(examples: Examples, excluded: Examples | None, seed: int) -> Examples:
    """Returns a bounded sample of distinct examples in random order, with no sequence that `excluded` has.

    Each sequence is an example of its own, as `single_sequences` gives them.
    """
    excluded_hashes = sequence_hashes(excluded) if excluded else set()
    seen: set[tuple[int, ...]] = set()
    indices: list[int] = []
    token_count = 0
    image_bytes: dict[str, int] = {}
    for index in _random_order(examples, seed):
        sequences = [examples.keys[span] for span in examples.spans(index)]
        hashes = tuple(map(sequence_hash, sequences))
        if hashes in seen or not excluded_hashes.isdisjoint(hashes):
            continue
        seen.add(hashes)
        indices.append(int(index))
        token_count += sum(map(len, sequences))
        if examples.images:
            images = examples.images.used_in(np.concatenate(sequences))
            image_bytes |= {image.digest: image.file.size for image in images if image.file}
            if sum(image_bytes.values()) >= _MAX_IMAGE_BYTES:
                break
        if len(indices) * examples.width >= _MAX_SEQUENCES or token_count >= _MAX_TOKENS:
            break
    return single_sequences(examples, indices)


def _random_order(examples: Examples, seed: int) -> np.ndarray:
    """Shuffles the examples' indices. One with a higher repeat is that much likelier to come first."""
    generator = np.random.default_rng([seed, 1])
    if examples.repeats is None:
        return generator.permutation(len(examples))
    return np.argsort(generator.exponential(1 / examples.repeats))


def single_sequences(examples: Examples, indices: Iterable[int]) -> Examples:
    """Returns each sequence of these examples as an example of its own, with the loss mask on its answers.

    So a preference pair gives both of its answers, since what was learned lies in the difference between them.
    """
    builder = ExampleBuilder()
    for index in indices:
        for span in examples.spans(index):
            sequence = examples.tokens_in(span)
            sequence.loss_mask = bytearray(examples.in_answer[span].tobytes())
            builder.add(int(examples.independent_units[index]), sequence)
    return builder.build()


def sequence_hashes(examples: Examples) -> set[int]:
    """Hashes each sequence, for finding its copies in other examples."""
    return {sequence_hash(keys) for keys in np.split(examples.keys, examples.offsets[1:-1])}


def sequence_hash(keys: np.ndarray) -> int:
    """Hashes a sequence's prefix keys, which tell its images apart. Examples without images hold narrower keys."""
    return token_hash(keys.astype(np.int64))

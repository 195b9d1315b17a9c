"""Holds a tokenized data set in flat arrays, at five bytes a token however many rows there are."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from macft.data.images.record import STORED_CONTENT, STORED_INDEX, ImageRecord, ImageTable, index_in_image, is_image_key
from macft.data.teacher_logits import TeacherLogits
from macft.models.weights.tensor_files import list_tensors, write_tensors

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# The sparse labels are hashed in dense chunks of this many cells.
_LABEL_CELLS_PER_CHUNK = 1 << 24
_PER_TOKEN_FIELDS = ("tokens", "loss_mask", "answers", "prefix_keys", "token_type_ids", "tags", "word_starts")
_FIELDS_OUTSIDE_FINGERPRINT = ("rows", "reference", "groups")
_OTHER_FIELDS = ("teacher_logits", "images")  # These are not arrays.
_STORED_LOSS_MASK = "trained"  # The loss mask's name in a saved file.


@dataclass(slots=True)
class Tokens:
    """One tokenized sequence."""

    ids: list[int]
    loss_mask: bytearray
    """1 for each token that the model learns to predict."""
    prefix_keys: list[int] | None = None
    """A signed 64-bit key for each token's input, which is by default its id.

    Prefix sharing and dropout go by these. Inputs that have the same ids and differ, as the placeholder tokens of two
    images do, need different keys, or else they would be computed once.
    """
    images: tuple[ImageRecord, ...] = ()
    """The images whose placeholder tokens it has, in order."""
    token_type_ids: bytearray | None = None
    """For a pair of texts in a model such as BERT, which text each token belongs to. None stands for all zeros."""

    @staticmethod
    def of_prompt(ids: list[int]) -> "Tokens":
        """Returns a sequence in which nothing is to be predicted."""
        return Tokens(ids, bytearray(len(ids)))

    def truncated(self, max_length: int) -> "Tokens":
        """Returns the first `max_length` tokens, or fewer where that would cut an image in two."""
        assert self.token_type_ids is None  # A pair is truncated as it is joined.
        if self.prefix_keys is None:
            return Tokens(self.ids[:max_length], self.loss_mask[:max_length])
        images = self.images
        for number, span in enumerate(self.image_spans()):
            if span.stop > max_length:
                max_length = min(max_length, span.start)
                images = images[:number]
                break
        return Tokens(self.ids[:max_length], self.loss_mask[:max_length], self.prefix_keys[:max_length], images)

    def with_images(self, images: Sequence[ImageRecord]) -> "Tokens":
        """Gives its placeholder tokens the keys of these images, which must account for every one of them."""
        if not images:
            return self
        processor = images[0].processor
        assert processor is not None
        keys = np.array(self.ids, np.int64)
        image_keys = [np.arange(image.token_count) + image.first_key for image in images]
        keys[keys == processor.token_id] = np.concatenate(image_keys)
        return replace(self, prefix_keys=keys.tolist(), images=tuple(images))

    def followed_by(self, ids: Sequence[int]) -> "Tokens":
        """Takes this for a prompt, and returns it with a completion, which is all that the loss mask covers."""
        loss_mask = bytearray(len(self.ids)) + b"\1" * len(ids)
        prefix_keys = None if self.prefix_keys is None else [*self.prefix_keys, *ids]
        return Tokens([*self.ids, *ids], loss_mask, prefix_keys, self.images)

    def image_spans(self) -> list[slice]:
        """Returns where each image lies, from its first placeholder token to its last. Text may part its tiles."""
        if not self.images:
            return []
        keys = np.array(self.prefix_keys, np.int64)
        positions = np.flatnonzero(is_image_key(keys))
        firsts = np.flatnonzero(index_in_image(keys[positions]) == 0)
        return [slice(int(run[0]), int(run[-1]) + 1) for run in np.split(positions, firsts[1:])]


@dataclass(frozen=True)
class Examples:
    """A tokenized data set. An example is one sequence, or two for a preference pair, and all lie end to end."""

    tokens: np.ndarray
    """int32 (tokens,): the token ids."""
    loss_mask: np.ndarray
    """bool (tokens,): marks the tokens that the model learns to predict."""
    offsets: np.ndarray
    """(sequences + 1,): where each sequence starts, and then where the last one ends."""
    rows: np.ndarray
    """(examples,): the number of the row that each came from. A long text gives several examples."""
    labels: "csr_array | None" = None
    """bool (examples, labels). It is sparse, since both may run to many thousands."""
    reference: np.ndarray | None = None
    """The starting model's scores, from `Task.reference`: (examples,) for DPO, and (examples, 2) for KTO."""
    answers: np.ndarray | None = None
    """bool (tokens,): marks the answers' tokens. It is set only where the loss mask covers more, as in ORPO."""
    groups: np.ndarray | None = None
    """(examples,): the number of the first row with the same input."""
    prefix_keys: np.ndarray | None = None
    """int64 (tokens,), or None if every key is its token's id. See `Tokens.prefix_keys`."""
    token_type_ids: np.ndarray | None = None
    """uint8 (tokens,), or None if all are zero. See `Tokens.token_type_ids`."""
    values: np.ndarray | None = None
    """float64 (examples, outputs): the numbers that a head learns to give, with NaN where a row has none."""
    tags: np.ndarray | None = None
    """int32 (tokens,), for tagging: the head's output that is right at each loss position."""
    word_starts: np.ndarray | None = None
    """uint8 (tokens,), for tagging: 1 at each word's first token, or 2 if the word also begins an entity."""
    text_keys: np.ndarray | None = None
    """int64 (examples, 2), for search: the `text_key` of each one's query, and of its passage or else 0."""
    relevance: np.ndarray | None = None
    """int32 (examples,), for search: 1 if its passage answers its query, 0 if not, and -1 if it is the query alone."""
    is_unanswered: np.ndarray | None = None
    """bool (examples,): marks those that a teacher has yet to answer, in data that has any."""
    repeats: np.ndarray | None = None
    """float64 (examples,): how often each occurs in an epoch, on average. None stands for once."""
    sources: np.ndarray | None = None
    """int32 (examples,): the number of each one's source. It is set with `repeats`."""
    teacher_logits: TeacherLogits | None = None
    """A teacher's top tokens at the loss positions. They have files of their own, so `save` leaves them out."""
    images: ImageTable | None = None
    """Finds the image of a placeholder token's key. It may hold more than `used_images`."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def in_answer(self) -> np.ndarray:
        """bool (tokens,): marks the answers' tokens."""
        if self.answers is None:
            return self.loss_mask
        return self.answers

    @property
    def keys(self) -> np.ndarray:
        """(tokens,): what identifies each position's input. By default that is its token id."""
        if self.prefix_keys is None:
            return self.tokens
        return self.prefix_keys

    @property
    def independent_units(self) -> np.ndarray:
        """(examples,): a number that is equal for examples whose results are correlated, as for standard errors."""
        if self.groups is None:
            return self.rows
        return self.groups

    @property
    def occurrences(self) -> np.ndarray:
        """float64 (examples,): how often each occurs in an epoch, by which it counts in the data's statistics."""
        if self.repeats is None:
            return np.ones(len(self))
        return self.repeats

    @property
    def has_unanswered(self) -> bool:
        return self.is_unanswered is not None and bool(self.is_unanswered.any())

    @property
    def width(self) -> int:
        """The number of sequences in an example: 2 for preference pairs, and otherwise 1."""
        return (len(self.offsets) - 1) // max(1, len(self))

    @property
    def lengths(self) -> np.ndarray:
        """(examples, width): each sequence's number of tokens."""
        return np.diff(self.offsets).reshape(len(self), self.width)

    def spans(self, example: int) -> list[slice]:
        """Returns where each of an example's sequences lies in the per-token arrays."""
        width = self.width
        edges = self.offsets[example * width : (example + 1) * width + 1].tolist()
        return [slice(start, end) for start, end in pairwise(edges)]

    def token_counts(self, examples: Sequence[int]) -> list[int]:
        """Returns the number of tokens in each of these examples."""
        first_sequences = np.asarray(examples, np.int64) * self.width
        starts = self.offsets[first_sequences]
        ends = self.offsets[first_sequences + self.width]
        return (ends - starts).tolist()

    def sequences(self, example: int) -> list[np.ndarray]:
        """Returns the token ids of each of an example's sequences."""
        return [self.tokens[span] for span in self.spans(example)]

    def tokens_in(self, span: slice) -> Tokens:
        """Returns a sequence, or a part of one that cuts no image, as it was before it was added."""
        tokens = Tokens(self.tokens[span].tolist(), bytearray(self.loss_mask[span].tobytes()))
        if self.prefix_keys is not None:
            keys = self.prefix_keys[span]
            tokens.prefix_keys = keys.tolist()
            if self.images is not None:
                tokens.images = tuple(self.images.starting_in(keys))
        if self.token_type_ids is not None:
            tokens.token_type_ids = bytearray(self.token_type_ids[span].tobytes())
        return tokens

    def used_images(self) -> list[ImageRecord]:
        """Returns the distinct images of these examples, in the order of their first use."""
        if self.images is None:
            return []
        return self.images.used_in(self.keys)

    def take(self, mask: np.ndarray) -> "Examples":
        """Returns the examples for which `mask: (examples,)` is true, in their order."""
        lengths = self.lengths
        token_mask = np.repeat(mask, lengths.sum(axis=1))
        arrays = {}
        for name, values in self._arrays().items():
            if name == "offsets":
                arrays[name] = np.concatenate([[0], np.cumsum(lengths[mask])])
            elif name in _PER_TOKEN_FIELDS:
                arrays[name] = values[token_mask]
            else:
                arrays[name] = values[mask]
        teacher_logits = self.teacher_logits[mask] if self.teacher_logits else None
        return Examples(**arrays, teacher_logits=teacher_logits, images=self.images)

    def first(self, count: int) -> "Examples":
        return self.take(np.arange(len(self)) < count)

    def within(self, max_tokens: int) -> "Examples":
        """Returns the first examples, as many as have at most `max_tokens` together, but at least one."""
        ends = self.offsets[self.width :: self.width]
        return self.first(max(1, int(np.count_nonzero(ends <= max_tokens))))

    def row_hashes(self) -> np.ndarray:
        """Hashes each row's inputs, for finding duplicates."""
        keys = self.keys
        first_examples = np.flatnonzero(np.diff(self.rows, prepend=-1))
        starts = self.offsets[first_examples * self.width].tolist()
        hashes = (token_hash(keys[start:end]) for start, end in pairwise([*starts, len(keys)]))
        return np.fromiter(hashes, np.uint64, len(starts))

    def fingerprint(self) -> str:
        """Hashes all that the model is trained on. A run stores this, and resumes only on data that matches it."""
        digest = hashlib.sha256()
        for name, values in self._arrays().items():
            if name == "labels":
                assert self.labels is not None
                chunk_rows = _LABEL_CELLS_PER_CHUNK // self.labels.shape[1]
                for start in range(0, len(self), chunk_rows):
                    digest.update(self.labels[start : start + chunk_rows].toarray().data)
            elif name not in _FIELDS_OUTSIDE_FINGERPRINT:
                digest.update(np.ascontiguousarray(values).data)
        for image in self.used_images():
            digest.update(image.digest.encode())
        return digest.hexdigest()

    def save(self, path: Path) -> None:
        """Writes the examples to a safetensors file."""
        arrays = self._arrays()
        arrays[_STORED_LOSS_MASK] = arrays.pop("loss_mask")
        if self.labels is not None:
            arrays["labels"] = self.labels.toarray()
        images = self.used_images()
        if images:
            from macft.data.images.stored import image_arrays  # It imports Pillow, which text has no need of.

            arrays |= image_arrays(images)
        write_tensors(path, arrays)

    @staticmethod
    def load(path: Path) -> "Examples":
        """Reads the examples that `save` wrote."""
        tensors = list_tensors(path)
        images = None
        if STORED_INDEX in tensors:
            from macft.data.images.stored import load_images

            images = load_images(tensors.pop(STORED_INDEX), tensors.pop(STORED_CONTENT))
        arrays = {name: tensor.read() for name, tensor in tensors.items()}
        arrays["loss_mask"] = arrays.pop(_STORED_LOSS_MASK)
        examples = Examples(**arrays, teacher_logits=None, images=images)
        if "labels" in arrays:
            return replace(examples, labels=sparse_labels(arrays["labels"]))
        return examples

    def _arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays that are set, by name."""
        return {name: values for name, values in vars(self).items() if values is not None and name not in _OTHER_FIELDS}


def concatenated(parts: Sequence[Examples]) -> Examples:
    """Joins the examples of one task. Of the optional arrays, it keeps those that every part has or can stand for."""
    assert not any(part.teacher_logits for part in parts)
    arrays = {}
    for name in dict.fromkeys(name for part in parts for name in part._arrays()):
        values = [_array_or_default(part, name) for part in parts]
        if name == "offsets":
            arrays[name] = np.concatenate([[0], np.cumsum(np.concatenate([np.diff(part.offsets) for part in parts]))])
        elif name == "labels":
            from scipy.sparse import vstack  # It is slow to import.

            arrays[name] = vstack(values, format="csr")
        elif all(value is not None for value in values):
            arrays[name] = np.concatenate([value for value in values if value is not None])
    images = ImageTable()
    for part in parts:
        for image in part.used_images():
            images.add(image)
    return Examples(**arrays, teacher_logits=None, images=images or None)


def _array_or_default(examples: Examples, name: str) -> np.ndarray | None:
    """Returns one of the arrays, or the values that its absence stands for."""
    values: np.ndarray | None = getattr(examples, name)
    if values is not None:
        return values
    match name:
        case "answers":
            return examples.loss_mask
        case "groups":
            return examples.rows
        case "prefix_keys":
            return examples.tokens
        case "token_type_ids":
            return np.zeros(len(examples.tokens), np.uint8)
        case "is_unanswered":
            return np.zeros(len(examples), bool)
    return None


def token_hash(tokens: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(tokens.tobytes())


def sparse_labels(*arguments: object) -> "csr_array":
    """Builds a sparse bool matrix of labels from the positional arguments of SciPy's `csr_array`."""
    from scipy.sparse import csr_array  # It is slow to import, and only classifiers need it.

    return csr_array(*arguments, dtype=bool)


class ExampleBuilder:
    """Collects examples one at a time, in compact buffers."""

    def __init__(self) -> None:
        self._tokens = array("i")
        self._loss_mask = bytearray()
        self._offsets = array("q", [0])
        self._rows = array("q")
        self._prefix_keys: array[int] | None = None
        self._images = ImageTable()
        self._token_type_ids = bytearray()
        """It ends with the last sequence that has any, so that single texts cost no memory for them."""

    def add(self, row: int, *sequences: Tokens) -> None:
        """Adds one example, which came from the row with this number."""
        for sequence in sequences:
            if sequence.prefix_keys is not None or self._prefix_keys is not None:
                self._add_prefix_keys(sequence)
            for image in sequence.images:
                self._images.add(image)
            if sequence.token_type_ids is not None:
                self._pad_token_type_ids()
                self._token_type_ids += sequence.token_type_ids
            self._tokens.fromlist(sequence.ids)
            self._loss_mask += sequence.loss_mask
            self._offsets.append(len(self._tokens))
        self._rows.append(row)

    def build(self) -> Examples:
        prefix_keys = None
        if self._prefix_keys is not None:
            prefix_keys = np.frombuffer(self._prefix_keys, np.int64)
        token_type_ids = None
        if self._token_type_ids:
            self._pad_token_type_ids()
            token_type_ids = np.frombuffer(self._token_type_ids, np.uint8)
        return Examples(
            tokens=np.frombuffer(self._tokens, np.int32),
            loss_mask=np.frombuffer(self._loss_mask, bool),
            offsets=np.array(self._offsets, np.int64),
            rows=np.array(self._rows, np.int64),
            prefix_keys=prefix_keys,
            images=self._images or None,
            token_type_ids=token_type_ids,
        )

    def _pad_token_type_ids(self) -> None:
        self._token_type_ids += bytes(len(self._tokens) - len(self._token_type_ids))

    def _add_prefix_keys(self, sequence: Tokens) -> None:
        keys = sequence.ids if sequence.prefix_keys is None else sequence.prefix_keys
        if len(keys) != len(sequence.ids):
            raise ValueError(f"A sequence of {len(sequence.ids)} tokens has {len(keys)} prefix keys.")
        if self._prefix_keys is None:
            # Keys are stored only once a sequence has some, so that text costs no memory for them.
            self._prefix_keys = array("q", self._tokens)
        self._prefix_keys.fromlist(keys)

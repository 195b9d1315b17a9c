"""`Weights`: a checkpoint's weights under transformers' names, read on demand and quantized on the way if asked."""

import copy
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from macft.checksums import checksum
from macft.errors import MacftError
from macft.models.hub import ModelFiles
from macft.models.spec import LM_HEAD, ModelSpec
from macft.models.weights import quantized_cache
from macft.models.weights.headers import standard_names
from macft.models.weights.packed_formats import InFile, StoredWeight
from macft.models.weights.quantization import GROUP_SIZE, Quantized, Weight, quantize
from macft.models.weights.tensor_files import StoredTensor, TensorSource, tensor_checksums

QUANTIZE_FROM_PARAMETERS = 2_000_000_000
"""The size from which `quantize: auto` quantizes a model."""
_AUTO_BITS = 4
_FINGERPRINTED_VALUES = 2048  # Stored runs have fingerprints of this many values of each tensor.

_BitsAndBlock = tuple[int | None, int]


def choose_bits(spec: ModelSpec, setting: str | int) -> int | None:
    """Resolves the recipe's `quantize`. The choice depends on the model alone, never on the machine."""
    if spec.stored_bits:
        if setting not in ("auto", spec.stored_bits):
            raise MacftError(
                f"This model is stored at {spec.stored_bits} bits, so quantize cannot be {setting}. "
                "Leave it at auto, or use the original weights."
            )
        return spec.stored_bits
    if setting == "none":
        return None
    if setting == "auto":
        return _AUTO_BITS if spec.parameters >= QUANTIZE_FROM_PARAMETERS else None
    return int(setting)


class Weights:
    """Reads a model's tensors on demand.

    In the view that `quantized` gives, the blocks' linear layers and experts come back quantized. Views share their
    spec and their caches.
    """

    def __init__(self, name: str, spec: ModelSpec, paths: Sequence[Path] = ()) -> None:
        """`spec` lists the tensors, and `paths` are the safetensors files that hold them, if any do."""
        if spec.headers is None:
            raise MacftError(f"{name} lacks its weights: its files hold no tensors.")
        self.name = name
        self.spec = spec
        self.paths = list(paths)
        self.layout = spec.headers.layout
        self.is_mlx = spec.headers.is_mlx
        self.stored: dict[str, StoredWeight] = dict(spec.headers.weights)
        # The bits to which this view quantizes. It is None if the weights are used as they are stored.
        self.bits: int | None = None

        self._in_disk_cache: dict[_BitsAndBlock, dict[str, InFile]] = {}
        self._in_memory_cache: dict[_BitsAndBlock, dict[str, np.ndarray]] = {}
        self._caches_in_memory = False

        if spec.tie_word_embeddings and not spec.family.is_encoder:
            # A tied checkpoint may hold its one matrix under either name, or under both.
            head = self.stored.pop(f"{LM_HEAD}.weight", None)
            if head:
                self.stored.setdefault(f"{spec.embed_tokens}.weight", head)

    @classmethod
    def from_files(cls, files: ModelFiles, spec: ModelSpec) -> "Weights":
        """Opens the files that `spec` was read from, and downloads them first if need be."""
        paths = files.weight_files()
        if spec.is_estimate:
            spec = spec.with_tensors(files.headers())
        return cls(files.name, spec, paths)

    @classmethod
    def from_tensors(cls, name: str, spec: ModelSpec, tensors: Mapping[str, TensorSource]) -> "Weights":
        """Makes weights that have no safetensors file behind them."""
        return cls(name, spec.with_tensors(tensors))

    @property
    def folder(self) -> Path:
        return self.paths[0].parent

    def quantized(self, bits: int) -> "Weights":
        """Returns a view that quantizes the blocks' matrices, unless they are stored quantized."""
        view = copy.copy(self)
        view.bits = None if self.spec.stored_bits else bits
        return view

    @property
    def as_stored(self) -> "Weights":
        """A view that quantizes nothing."""
        view = copy.copy(self)
        view.bits = None
        return view

    def with_changes(self, spec: ModelSpec, changed: Mapping[str, StoredWeight]) -> "Weights":
        """Returns a view with other weights outside the blocks. It keeps this one's checksum, and so its cache."""
        view = copy.copy(self)
        view.checksum = self.checksum
        view.spec = spec
        view.stored = {**self.stored, **changed}
        return view

    def keep_quantized(self) -> None:
        """Keeps quantized blocks in memory for later runs, where the model is too small for the cache on disk."""
        self._caches_in_memory = True

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def weight(self, name: str, rows: np.ndarray | None = None) -> Weight:
        """Reads one weight, or only some of its rows, as it is stored."""
        return self._stored_weight(name).read(rows)

    def block(self, index: int, *, matrices: bool = True) -> Iterator[tuple[str, Weight]]:
        """Yields one block's weights by their names within it. Its `matrices` are nearly all of its size."""
        block = self.spec.blocks[index]
        quantized = {}
        if self.bits and matrices:
            quantized = self._quantized_matrices(index)
        for name in block.weights:
            if name in quantized:
                yield name, quantized.pop(name)
            elif matrices or name.removesuffix(".weight") not in block.matrices:
                yield name, self.weight(f"{block.prefix}.{name}")

    def matrices(self, index: int) -> Iterator[tuple[str, InFile | Weight]]:
        """Yields each of a block's matrices by module: its place if a file holds it as it is used, else its values."""
        block = self.spec.blocks[index]
        cached = self._in_disk_cache.get((self.bits, index), {})
        quantized = {}
        if self.bits and not cached:
            quantized = self._quantized_matrices(index)
        for path in block.matrices:
            name = f"{path}.weight"
            stored = block.weights[name]
            if path in cached:
                yield path, cached[path]
            elif name in quantized:
                yield path, quantized.pop(name)
            elif stored.in_file:
                yield path, stored.in_file
            else:
                yield path, stored.read(None)

    def cache_on_disk(self, index: int) -> None:
        """Makes sure that a block's quantized matrices are in a file to stream from."""
        if not self.bits or not self.paths or (self.bits, index) in self._in_disk_cache:
            return
        tensors = quantized_cache.ensure(self._cache_folder(), index, partial(self._quantize, index))
        in_file = {}
        for path in self._quantizable(index):
            parts = {
                "words": tensors[f"{path}.weight"],
                "scales": tensors[f"{path}.scales"],
                "biases": tensors[f"{path}.biases"],
            }
            in_file[path] = InFile(parts, self.bits)
        self._in_disk_cache[self.bits, index] = in_file

    def lm_head(self, *, matrix: bool = True) -> dict[str, Weight]:
        """Reads the layer that turns hidden states into logits: its `weight` if `matrix` is set, and any `bias`."""
        name = f"{self.spec.lm_head}.weight"
        if name not in self.stored:
            raise MacftError(f"{self.name} has no language-model head, so it can classify and embed but not generate.")
        self.require_shape(name, (self.spec.vocab_size, self.spec.hidden_size))
        parts = {}
        if matrix:
            parts["weight"] = self.weight(name)
        if f"{LM_HEAD}.bias" in self.stored:
            parts["bias"] = self.weight(f"{LM_HEAD}.bias")
        return parts

    def require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """Raises unless the checkpoint has this weight, in this shape."""
        stored_shape = self._stored_weight(name).shape
        if stored_shape != tuple(shape):
            module = name.removesuffix(".weight")
            raise MacftError(f"In {self.name}, {module} has shape {stored_shape}, but its config says {tuple(shape)}.")

    def outside_blocks(self) -> list[str]:
        """Returns the names of the text model's weights before and after its blocks. No head is among them."""
        spec = self.spec
        names = []
        for name in self.stored:
            is_in_text_model = name.startswith(f"{spec.root}.") and ".pooler." not in name
            if is_in_text_model and not name.startswith(spec.layers_prefix) and not spec.is_unused(name):
                names.append(name)
        return names

    def other_parts(self) -> list[str]:
        """Returns the names that the text model does not read: heads, vision, audio and multi-token prediction."""
        in_text_model = set(self.outside_blocks())
        for block in self.spec.blocks:
            in_text_model.update(f"{block.prefix}.{name}" for name in block.weights)
        return [name for name in self.stored if name not in in_text_model]

    @cached_property
    def checksum(self) -> str:
        """The checksum of every value, which is the same however the tensors are spread over files."""
        is_tied = self.spec.tie_word_embeddings
        checksums_by_file = {path: tensor_checksums(path) for path in self.paths}
        descriptions = []
        for name, stored_name, tensor in self._tensors_in_files():
            if is_tied and f"{LM_HEAD}." in name:
                continue
            tensor_checksum = checksums_by_file[tensor.path][stored_name]
            descriptions.append((name, tensor.dtype.name, tensor.shape, tensor_checksum))
        return checksum(json.dumps([descriptions, is_tied]).encode())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of each tensor's name, shape and first values. It is all that an older run knows of its base."""
        digest = hashlib.sha256()
        for name, _, tensor in self._tensors_in_files():
            digest.update(f"{name}{tensor.shape}".encode())
            digest.update(tensor.first_values(_FINGERPRINTED_VALUES).tobytes())
        return digest.hexdigest()

    @property
    def is_worth_caching(self) -> bool:
        """Whether quantized blocks are kept in the cache on disk."""
        return bool(self.paths) and self.spec.parameters >= quantized_cache.FROM_PARAMETERS

    def _stored_weight(self, name: str) -> StoredWeight:
        if name not in self.stored:
            raise MacftError(f"{self.name} lacks the tensor {name}.")
        return self.stored[name]

    def _tensors_in_files(self) -> Iterator[tuple[str, str, StoredTensor]]:
        """Yields (standard name, stored name, tensor) for each tensor, in the order of the standard names."""
        tensors = self.spec.tensors or {}
        for name, stored_name in sorted(standard_names(tensors, self.spec.root).items()):
            tensor = tensors[stored_name]
            assert isinstance(tensor, StoredTensor), "Only weights in files have a checksum."
            yield name, stored_name, tensor

    def _quantizable(self, index: int) -> list[str]:
        matrices = self.spec.blocks[index].matrices
        return [path for path, shape in matrices.items() if shape[-1] % GROUP_SIZE == 0]

    def _quantize(self, index: int) -> dict[str, np.ndarray]:
        """Quantizes a block's matrices, and returns their parts as the cache stores them."""
        assert self.bits
        prefix = self.spec.blocks[index].prefix
        tensors: dict[str, np.ndarray] = {}
        for path in self._quantizable(index):
            # The unquantized matrix is given no name, so that it is freed before the next one is read.
            quantized = quantize(np.asarray(self.weight(f"{prefix}.{path}.weight")), self.bits)
            tensors |= quantized.tensors(path)
        return tensors

    def _quantized_matrices(self, index: int) -> dict[str, Quantized]:
        """Returns a block's quantized matrices by their weights' names, from a cache if one has them."""
        assert self.bits
        if self.is_worth_caching:
            tensors = quantized_cache.fetch(self._cache_folder(), index, partial(self._quantize, index))
        else:
            tensors = self._in_memory_cache.get((self.bits, index)) or self._quantize(index)
            if self._caches_in_memory:
                self._in_memory_cache[self.bits, index] = tensors
        matrices = {}
        for path in self._quantizable(index):
            name = f"{path}.weight"
            matrices[name] = Quantized(tensors[name], tensors[f"{path}.scales"], tensors[f"{path}.biases"], self.bits)
        return matrices

    def _cache_folder(self) -> Path:
        assert self.bits
        return quantized_cache.model_folder(self.name, self.bits, self.checksum)

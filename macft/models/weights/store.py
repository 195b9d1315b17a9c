"""A checkpoint's weights under transformers' names, quantized on the way if asked."""

import copy
import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from macft.checksums import checksum
from macft.errors import MacftError
from macft.models.architecture import Architecture
from macft.models.hub import ModelFiles
from macft.models.weights import quantized_cache
from macft.models.weights.headers import whole_names
from macft.models.weights.packed_formats import InFile, StoredWeight
from macft.models.weights.quantization import GROUP_SIZE, Quantized, Weight, as_float32, quantize
from macft.models.weights.tensor_files import StoredTensor, list_tensors, tensor_checksums

QUANTIZE_FROM_PARAMETERS = 2_000_000_000
_ROWS_COMPARED_AT_ONCE = 4096


def choose_bits(architecture: Architecture, setting: str | int) -> int | None:
    """Resolves the recipe's `quantize`. It depends on the model alone, never on the machine."""
    if stored := architecture.stored_bits:
        if setting not in ("auto", stored):
            raise MacftError(
                f"This model is stored at {stored} bits, so quantize cannot be {setting}. "
                "Leave it at auto, or use the original weights."
            )
        return stored
    if setting == "auto":
        return 4 if architecture.parameters >= QUANTIZE_FROM_PARAMETERS else None
    return None if setting == "none" else int(setting)


class Weights:
    """Reads tensors on demand. Once `quantized`, the blocks' linear layers and experts come back quantized."""

    def __init__(self, files: ModelFiles, architecture: Architecture) -> None:
        self.paths = files.weight_files()
        self._open(files.name, architecture, {n: t for path in self.paths for n, t in list_tensors(path).items()})

    @classmethod
    def held(cls, name: str, architecture: Architecture, tensors: dict[str, Any]) -> "Weights":
        """With no safetensors file behind them."""
        weights = cls.__new__(cls)
        weights.paths = []
        weights._open(name, architecture, tensors)
        return weights

    def _open(self, name: str, architecture: Architecture, tensors: dict[str, StoredTensor]) -> None:
        self.name, self._tensors = name, tensors
        self.bits: int | None = None
        self._cached: dict[tuple[int | None, int], dict[str, InFile]] = {}
        self._kept: dict[tuple[int | None, int], dict[str, np.ndarray]] = {}
        self._keeps = False
        self.architecture = replace(architecture, headers=lambda: tensors)
        assert self.architecture.checkpoint
        self.stored: dict[str, StoredWeight] = dict(self.architecture.checkpoint.weights)
        self.layout, self.is_mlx = self.architecture.checkpoint.layout, self.architecture.checkpoint.is_mlx
        if architecture.tied and not architecture.family.is_encoder and "lm_head.weight" in self.stored:
            self._settle_tying()

    def _settle_tying(self) -> None:
        """As transformers does: a stored head that differs from the embedding is used, whatever the config says."""
        head = self.stored["lm_head.weight"]
        table = self.stored.setdefault(f"{self.architecture.embedding}.weight", head)
        starts = range(_ROWS_COMPARED_AT_ONCE, head.shape[0], _ROWS_COMPARED_AT_ONCE)
        if table is head or (table.shape == head.shape and all(
            np.array_equal(as_float32(head.read(rows)), as_float32(table.read(rows)))
            for rows in np.split(np.arange(head.shape[0]), starts)
        )):  # fmt: skip
            del self.stored["lm_head.weight"]
        else:
            self.architecture = replace(self.architecture, tied=False)

    @property
    def folder(self) -> Path:
        return self.paths[0].parent

    def quantized(self, bits: int) -> "Weights":
        view = copy.copy(self)
        view.bits = None if self.architecture.stored_bits else bits
        return view

    @property
    def as_stored(self) -> "Weights":
        view = copy.copy(self)
        view.bits = None
        return view

    def keep_quantized(self) -> None:
        """For later runs on this model, where it is too small for the cache on disk."""
        self._keeps = True

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def weight(self, name: str, rows: np.ndarray | None = None) -> Weight:
        """As it is stored."""
        if name not in self.stored:
            raise MacftError(f"{self.name} lacks the tensor {name}.")
        return self.stored[name].read(rows)

    def block(self, index: int, *, matrices: bool = True) -> Iterator[tuple[str, Weight]]:
        """The weights of one block, by their names within it. Its matrices are nearly all of its size."""
        block = self.architecture.blocks[index]
        quantized = self._quantized_matrices(index) if self.bits and matrices else {}
        for name in block.weights:
            if matrices or name.removesuffix(".weight") not in block.matrices:
                yield name, quantized.pop(name) if name in quantized else self.weight(f"{block.prefix}.{name}")

    def matrices(self, index: int) -> Iterator[tuple[str, InFile | Weight]]:
        """By module: where a file holds each as it is used, or else its values."""
        block, cached = self.architecture.blocks[index], self._cached.get((self.bits, index), {})
        quantized = self._quantized_matrices(index) if self.bits and not cached else {}
        for path in block.matrices:
            stored, name = block.weights[f"{path}.weight"], f"{path}.weight"
            yield path, cached.get(path) or quantized.pop(name, None) or stored.in_file or stored.read(None)

    def cache_on_disk(self, index: int) -> None:
        """Makes sure that the block's quantized matrices are in a file to stream from."""
        if self.bits and self.paths and (self.bits, index) not in self._cached:
            stored = quantized_cache.ensure(self._cache_folder(), index, lambda: self._quantize(index))
            names = {"words": "weight", "scales": "scales", "biases": "biases"}
            self._cached[self.bits, index] = {
                path: InFile({part: stored[f"{path}.{name}"] for part, name in names.items()}, self.bits)
                for path in self._quantizable(index)
            }

    def lm_head(self, *, matrix: bool = True) -> dict[str, Weight]:
        """The layer that turns hidden states into logits over the vocabulary."""
        module, shape = self.architecture.lm_head, (self.architecture.vocab_size, self.architecture.hidden_size)
        if f"{module}.weight" not in self.stored:
            raise MacftError(f"{self.name} has no language-model head, so it can classify and embed but not write.")
        self.require_shape(f"{module}.weight", shape)
        bias = {"bias": self.weight("lm_head.bias")} if "lm_head.bias" in self.stored else {}
        return {"weight": self.weight(f"{module}.weight"), **bias} if matrix else bias

    def require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.stored:
            raise MacftError(f"{self.name} lacks the tensor {name}.")
        if (found := self.stored[name].shape) != tuple(shape):
            module = name.removesuffix(".weight")
            raise MacftError(f"In {self.name}, {module} has shape {found}, but its config says {tuple(shape)}.")

    def outside_blocks(self) -> list[str]:
        """Those of the text model that lie before and after its blocks. A head is not among them."""
        architecture = self.architecture
        blocks = architecture.block_prefix(0).removesuffix("0")
        names = (name for name in self.stored if name.startswith(f"{architecture.root}.") and ".pooler." not in name)
        return [name for name in names if not name.startswith(blocks) and not architecture.is_unused(name)]

    def other_parts(self) -> list[str]:
        """All that the text model does not read: heads, vision and audio, and layers that predict further tokens."""
        read = {f"{block.prefix}.{name}" for block in self.architecture.blocks for name in block.weights}
        read.update(self.outside_blocks())
        return [name for name in self.stored if name not in read]

    @cached_property
    def checksum(self) -> str:
        """Of every value, however the tensors are spread over files."""
        by_file = {path: tensor_checksums(path) for path in self.paths}
        described = [
            (name, tensor.dtype.name, tensor.shape, by_file[tensor.path][stored_name])
            for name, stored_name, tensor in self._listed()
            if not (self.architecture.tied and "lm_head." in name)
        ]
        return checksum(json.dumps([described, self.architecture.tied]).encode())

    @cached_property
    def fingerprint(self) -> str:
        """Of each tensor's name, shape and first values: all that a run from before checksums knows of its base."""
        digest = hashlib.sha256()
        for name, _, tensor in self._listed():
            digest.update(f"{name}{tensor.shape}".encode())
            digest.update(tensor.head(2048).tobytes())
        return digest.hexdigest()

    @property
    def is_worth_caching(self) -> bool:
        return bool(self.paths) and self.architecture.parameters >= quantized_cache.FROM_PARAMETERS

    def _listed(self) -> list[tuple[str, str, StoredTensor]]:
        names = whole_names(self._tensors, self.architecture.root)
        return [(name, stored_name, self._tensors[stored_name]) for name, stored_name in sorted(names.items())]

    def _quantizable(self, index: int) -> list[str]:
        return [path for path, shape in self.architecture.blocks[index].matrices.items() if shape[-1] % GROUP_SIZE == 0]

    def _quantize(self, index: int) -> dict[str, np.ndarray]:
        assert self.bits
        prefix, tensors = self.architecture.blocks[index].prefix, dict[str, np.ndarray]()
        for path in self._quantizable(index):
            tensors |= quantize(np.asarray(self.weight(f"{prefix}.{path}.weight")), self.bits).tensors(path)
        return tensors

    def _quantized_matrices(self, index: int) -> dict[str, Quantized]:
        assert self.bits
        compute = partial(self._quantize, index)
        if self.is_worth_caching:
            tensors = quantized_cache.fetch(self._cache_folder(), index, compute)
        else:
            tensors = self._kept.get((self.bits, index)) or compute()
            self._kept |= {(self.bits, index): tensors} if self._keeps else {}
        return {
            f"{path}.weight": Quantized(
                tensors[f"{path}.weight"], tensors[f"{path}.scales"], tensors[f"{path}.biases"], self.bits
            )
            for path in self._quantizable(index)
        }

    def _cache_folder(self) -> Path:
        return quantized_cache.root() / f"{quantized_cache.label(self.name, self.bits)}-{self.checksum[:16]}"

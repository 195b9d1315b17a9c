"""A checkpoint's weights under transformers' names, quantized on the way if asked."""

import hashlib
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from macft.errors import MacftError
from macft.models import quantized_cache
from macft.models.architecture import Architecture
from macft.models.hub import ModelFiles
from macft.models.quantization import GROUP_SIZE, Quantized, quantize
from macft.models.tensor_files import StoredTensor, list_tensors

Weight = np.ndarray | Quantized
QUANTIZE_FROM_PARAMETERS = 2_000_000_000
_DERIVED_BUFFERS = ("rotary_emb.inv_freq", "position_ids", "token_type_ids")
_BODY = re.compile(r"(layers|embed_tokens|norm|final_layernorm|embeddings|encoder|transformer|pooler)\.")


def choose_bits(architecture: Architecture, setting: str | int) -> int | None:
    """Resolves the recipe's `quantize`. It depends on the model alone, never on the machine."""
    if stored := architecture.stored_quantization:
        if setting not in ("auto", stored["bits"]):
            raise MacftError(
                f"This model is stored at {stored['bits']} bits, so quantize cannot be {setting}. "
                "Leave it at auto, or use the original weights."
            )
        return int(stored["bits"])
    if setting == "auto":
        return 4 if architecture.parameters >= QUANTIZE_FROM_PARAMETERS else None
    return None if setting == "none" else int(setting)


class Weights:
    """Reads tensors on demand. With `bits`, the blocks' linear layers come back quantized."""

    def __init__(self, files: ModelFiles, architecture: Architecture, bits: int | None = None) -> None:
        self.name = files.name
        self.architecture = architecture
        self.bits = None if architecture.stored_quantization else bits
        self._paths = files.weight_files()
        self.folder = self._paths[0].parent
        self.stored: dict[str, StoredTensor] = {
            self._canonical(name): tensor
            for path in self._paths
            for name, tensor in list_tensors(path).items()
            if not name.endswith(_DERIVED_BUFFERS)
        }

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def tensor(self, name: str) -> np.ndarray:
        return self._entry(name).read()

    def matrix(self, module: str, shape: tuple[int, int], rows: np.ndarray | None = None) -> Weight:
        """A linear layer's or an embedding's weight, as it is stored. With `rows`, only those are read."""

        def read(tensor: StoredTensor) -> np.ndarray:
            return tensor.read() if rows is None else tensor.rows(rows)

        stored = self._entry(f"{module}.weight")
        weight: Weight = read(stored)
        if f"{module}.scales" in self.stored:
            words = np.asarray(weight)
            bits = words.shape[1] * 32 // shape[1]
            if bits not in (4, 8):
                raise MacftError(f"{self.name} stores {module} at {bits} bits. macft reads 4 and 8.")
            scales, biases = (read(self._entry(f"{module}.{part}")) for part in ("scales", "biases"))
            weight = Quantized(words, scales, biases, bits)
        if (found := (stored.shape[0], *weight.shape[1:])) != shape:
            raise MacftError(f"In {self.name}, {module} has shape {found}, but its config says {shape}.")
        return weight

    def block(self, index: int) -> dict[str, Weight]:
        """Every weight of one block, by its name within the block."""
        prefix = self.architecture.family.block(index)
        block = self._quantized_linears(index) if self.bits else {}
        for path, shape in self.architecture.linears.items():
            if f"{path}.weight" not in block:
                block[f"{path}.weight"] = self.matrix(f"{prefix}.{path}", shape)
            if f"{prefix}.{path}.bias" in self.stored:
                block[f"{path}.bias"] = self.tensor(f"{prefix}.{path}.bias")
        for path in self.architecture.family.norms:
            block |= {f"{path}.{part}": value for part, value in self.norm(f"{prefix}.{path}").items()}
        return block

    def norm(self, module: str) -> dict[str, np.ndarray]:
        parts = ("weight", "bias") if self.architecture.family.layer_norm else ("weight",)
        return {part: self.tensor(f"{module}.{part}") for part in parts}

    def final_norm(self) -> dict[str, np.ndarray]:
        family = self.architecture.family
        return self.norm(f"{family.root}.{family.final_norm}") if family.final_norm else {}

    def output_head(self) -> dict[str, Weight]:
        """The layer that turns hidden states into logits over the vocabulary."""
        module, shape = self.architecture.output_head, (self.architecture.vocabulary, self.architecture.hidden)
        if f"{module}.weight" not in self.stored:
            raise MacftError(f"{self.name} has no language-model head, so it can classify and embed but not write.")
        bias = {"bias": self.tensor("lm_head.bias")} if "lm_head.bias" in self.stored else {}
        return {"weight": self.matrix(module, shape), **bias}

    def outside_blocks(self) -> Iterator[str]:
        family = self.architecture.family
        return (name for name in self.stored if not name.startswith(f"{family.root}.{family.layers}."))

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart wherever their files lie, from each tensor's name, shape and first bytes."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.stored.items()):
            digest.update(f"{name}{tensor.shape}".encode())
            digest.update(tensor.head(2048).tobytes())
        return digest.hexdigest()

    def _quantized_linears(self, index: int) -> dict[str, Weight]:
        assert self.bits
        bits, prefix = self.bits, self.architecture.family.block(index)
        shapes = {path: shape for path, shape in self.architecture.linears.items() if shape[1] % GROUP_SIZE == 0}

        def compute() -> dict[str, np.ndarray]:
            tensors: dict[str, np.ndarray] = {}
            for path, shape in shapes.items():
                tensors |= quantize(np.asarray(self.matrix(f"{prefix}.{path}", shape)), bits).tensors(path)
            return tensors

        worth_keeping = self.architecture.parameters >= quantized_cache.FROM_PARAMETERS
        tensors = quantized_cache.fetch(self._cache_folder(), index, compute) if worth_keeping else compute()
        return {
            f"{path}.weight": Quantized(
                tensors[f"{path}.weight"], tensors[f"{path}.scales"], tensors[f"{path}.biases"], bits
            )
            for path in shapes
        }

    def _cache_folder(self) -> Path:
        files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in self._paths]
        key = hashlib.sha256(f"{self.fingerprint}{files}".encode()).hexdigest()[:16]
        return quantized_cache.root() / f"{quantized_cache.label(self.name, self.bits)}-{key}"

    def _entry(self, name: str) -> StoredTensor:
        if name not in self.stored:
            raise MacftError(f"{self.name} lacks the tensor {name}.")
        return self.stored[name]

    def _canonical(self, name: str) -> str:
        # Early BERT files name a norm's parts in Greek, and a model saved without a head has no root prefix.
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        return f"{self.architecture.family.root}.{name}" if _BODY.match(name) else name

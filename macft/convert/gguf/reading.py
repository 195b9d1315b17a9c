"""Reading GGUF files as llama.cpp does. It shares only names with the writer, whose faults the check must see."""

import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from macft.convert.gguf.layout import GgufLayout
from macft.models.architecture import Architecture
from macft.models.rope import Rope, make_rope
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import HeldTensor, StoredTensor

_NEIGHBOURS_TURN_TOGETHER = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
_ADD_ONE_TO_NORMS = ("gemma2", "gemma3", "qwen35", "qwen35moe")


class GgufReader:
    def __init__(self, path: Path, architecture: Architecture) -> None:
        self._path, self._architecture, self._names = path, architecture, GgufLayout(architecture).names
        try:
            file = gguf.GGUFReader(path)
        except (ValueError, IndexError) as error:  # The writer uses NumPy's `tofile`, which can lose its end silently.
            raise OSError(f"{path.name} came out cut short, as on a full disk") from error
        self.kind = file.fields["general.architecture"].contents()
        self.settings = {
            key.removeprefix(f"{self.kind}."): field.contents()
            for key, field in file.fields.items()
            if not key.startswith("tokenizer.")
        }
        # Only the places are kept: the library maps the whole file, and what is read through it stays resident.
        self._places = {t.name: (t.data_offset, t.data.dtype, t.data.shape, t.tensor_type) for t in file.tensors}
        self.unread = set(self._places)

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Of a tensor by transformers' name. None if the file lacks it."""
        if not all(stored in self._places for stored in self._names(name)):
            return None
        _, dtype, shape, kind = self._places[self._names(name)[0]]
        shape = gguf.quant_shape_from_byte_shape(shape, kind) if dtype == np.uint8 else shape
        return (shape[0] * len(self._names(name)), *shape[1:])

    def weight(self, name: str, shape: tuple[int, ...], rows: np.ndarray | None = None) -> np.ndarray:
        """By transformers' name, and in its layout."""
        names = self._names(name)
        if rows is not None and len(names) == 1 and ("experts." in name or not names[0].startswith("blk.")):
            return self._plain(name, self._read(names[0], rows))  # The largest tensors, whose order is the same.
        values = np.concatenate([self._read(stored) for stored in names]).reshape(shape)
        values = self._plain(name, self._columns(name, self._rows(name, values)))
        return values if rows is None else values[rows]

    def lora(self, name: str) -> tuple[np.ndarray, np.ndarray] | None:
        """A matrix's A, and its B with the scale in it."""
        names = self._names(name)
        if not all(f"{stored}.lora_{part}" in self._places for stored in names for part in "ab"):
            return None
        a, *others = (self._read(f"{stored}.lora_a") for stored in names)
        if not all(np.array_equal(a, other) for other in others):
            return None
        b = np.concatenate([self._read(f"{stored}.lora_b") for stored in names])
        scale = self.settings.get("adapter.lora.alpha", 0) / b.shape[-1] or 1
        return self._columns(name, a), self._rows(name, b) * np.float32(scale)

    def rope(self, *, has_window: bool) -> Rope:
        """How a layer turns its heads, within the context that the file gives."""
        get = self.settings.get
        is_own = has_window and "rope.freq_base_swa" in self.settings
        suffix = "_swa" if is_own else ""
        width = get(f"rope.dimension_count{suffix}", get("rope.dimension_count", 0))
        parameters = {"rope_theta": get(f"rope.freq_base{suffix}", 1e4)}
        if is_own:
            return make_rope(parameters, width, 1)
        parameters |= {"rope_type": get("rope.scaling.type"), "factor": get("rope.scaling.factor")}
        rope = make_rope(parameters, width, get("rope.scaling.original_context_length", 1))
        names = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
        always, short, long = (self._read(name) if name in self._places else None for name in names)
        return Rope(
            rope.frequencies / math.prod(part for part in (always, short) if part is not None),
            rope.magnitude * get("rope.scaling.attn_factor", 1),
            None if long is None else rope.frequencies / long,
        )

    def as_weights(self, base: Weights) -> Weights:
        """The file's values of the base's text model and head."""
        held: dict[str, Any] = {}
        for name in base.stored.keys() - {name for name in base.other_parts() if not name.startswith("lm_head.")}:
            shape = base.stored[name].shape
            held[name] = HeldTensor(shape, partial(self.weight, name, shape))
            if self._architecture.family.transposed and len(shape) == 2 and self._names(name)[0].startswith("blk."):
                held[name] = HeldTensor(
                    shape[::-1], partial(lambda read, _: read().T, held[name].read)
                )  # As published.
        architecture = replace(self._architecture, stored={"model_type": self._architecture.model_type})
        return Weights.held(str(self._path), architecture, held)

    def _plain(self, name: str, values: np.ndarray) -> np.ndarray:
        stored = self._names(name)[0]
        if self.kind in _ADD_ONE_TO_NORMS and stored.endswith("norm.weight") and "ssm_norm" not in stored:
            return values - 1
        with np.errstate(invalid="ignore"):
            return np.log(-values) if stored.endswith("ssm_a") else values

    def _rows(self, name: str, values: np.ndarray) -> np.ndarray:
        stored, config = self._names(name)[0], self._architecture.config
        if self.kind in _NEIGHBOURS_TURN_TOGETHER and re.search(r"attn_[qk]\.", stored):
            # There, a head's features 2i and 2i + 1 turn together. In transformers, the ith of each half do.
            size = next(block.attention.head_dim for block in self._architecture.blocks if block.attention)
            heads = values.reshape(-1, size, *values.shape[1:])
            return np.concatenate([heads[:, 0::2], heads[:, 1::2]], axis=1).reshape(values.shape)
        if ".linear_attn." not in name or re.search("ssm_(out|norm)", stored):
            return values
        is_by_head = re.search("ssm_(a|dt|beta)", stored)
        start = len(values) - config.linear_num_value_heads * (1 if is_by_head else config.linear_value_head_dim)
        return np.concatenate([values[:start], self._by_key_head(values[start:], 0)])

    def _columns(self, name: str, values: np.ndarray) -> np.ndarray:
        return self._by_key_head(values, 1) if ".linear_attn.out_proj." in name else values

    def _by_key_head(self, values: np.ndarray, axis: int) -> np.ndarray:
        """In llama.cpp, value head i belongs to key head i % keys."""
        config = self._architecture.config
        heads, keys = np.split(values, config.linear_num_value_heads, axis), config.linear_num_key_heads
        return np.concatenate([head for key in range(keys) for head in heads[key::keys]], axis)

    def _read(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        self.unread.discard(name)
        offset, dtype, shape, kind = self._places[name]
        tensor = StoredTensor(self._path, offset, dtype, shape)
        return gguf.dequantize(tensor.read() if rows is None else tensor.rows(rows), kind)

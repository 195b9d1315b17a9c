"""Reading a GGUF file as llama.cpp does.

It takes tensor names from the writer's layout, but undoes each conversion with code of its own, so that a fault in the
writer does not cancel out.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from macft.convert.gguf.decoding import BITS_BY_TYPE, as_quantized
from macft.convert.gguf.layout import GgufLayout, attention_head_dim
from macft.json_types import JsonObject
from macft.models.rope import Rope, make_rope
from macft.models.spec import ModelSpec
from macft.models.weights.packed_formats import StoredWeight
from macft.models.weights.quantization import Quantized, estimated_packed_bytes
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import ComputedTensor, StoredTensor

# These repeat facts from `families.py` on purpose, by llama.cpp's names for the architectures.
_HAS_INTERLEAVED_ROPE = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
_ADDS_ONE_TO_NORMS = ("gemma2", "gemma3", "qwen35", "qwen35moe")
_DEFAULT_ROPE_THETA = 1e4
_REORDERED_COLUMNS = ".linear_attn.out_proj."
_SCALE_BITS_PER_WEIGHT = 2  # In memory, 32 weights share a float32 scale and a float32 bias.
# The other keys of the base's config.json, such as its quantization, do not describe the file's tensors.
_CONFIG_KEYS_KEPT = ("model_type", "vision_config")


@dataclass(frozen=True)
class _EncodedTensor:
    """Where a tensor lies in the file, and the type that its bytes are in."""

    location: StoredTensor
    tensor_type: gguf.GGMLQuantizationType


def open_gguf(path: Path) -> gguf.GGUFReader:
    """Opens a file that macft has written, in the gguf library."""
    try:
        return gguf.GGUFReader(path)
    except (ValueError, IndexError) as error:
        # The writer uses NumPy's `tofile`, which can lose the end of a file without an error.
        raise OSError(f"{path.name} came out cut short, as on a full disk") from error


def _added_tokens(file: gguf.GGUFReader, role: str) -> list[int]:
    """Returns the `bos` or the `eos` token if llama.cpp adds it to each text, and otherwise nothing."""
    is_added = file.get_field(f"tokenizer.ggml.add_{role}_token")
    token = file.get_field(f"tokenizer.ggml.{role}_token_id")
    if is_added and token and is_added.contents():
        return [token.contents()]
    return []


class GgufReader:
    """Reads a model or an adapter back in float32. Each `name` is transformers', and so is the layout of the values."""

    def __init__(self, path: Path, spec: ModelSpec) -> None:
        self._path = path
        self._spec = spec
        self._gguf_names = GgufLayout(spec).gguf_names
        file = open_gguf(path)

        self._gguf_architecture = file.fields["general.architecture"].contents()
        self.settings: JsonObject = {}
        """The header without the tokenizer, and without the architecture's name in front of its keys."""
        for key, field in file.fields.items():
            if not key.startswith("tokenizer."):
                self.settings[key.removeprefix(f"{self._gguf_architecture}.")] = field.contents()

        self.special_prefix_and_suffix = (_added_tokens(file, "bos"), _added_tokens(file, "eos"))
        """The tokens that llama.cpp puts before a text, and those that it puts after."""

        # Only locations are kept. The library maps the whole file, and what is read through it stays resident.
        self._tensors: dict[str, _EncodedTensor] = {}
        for tensor in file.tensors:
            location = StoredTensor(path, tensor.data_offset, tensor.data.dtype, tensor.data.shape)
            self._tensors[tensor.name] = _EncodedTensor(location, tensor.tensor_type)
        self.unread_names = set(self._tensors)
        """The file's names of the tensors that have not been read yet."""

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Returns the shape of a tensor's decoded values, or None if the file lacks it."""
        gguf_names = self._gguf_names(name)
        if not all(gguf_name in self._tensors for gguf_name in gguf_names):
            return None
        first_part = self._tensors[gguf_names[0]]
        shape = first_part.location.shape
        if first_part.location.dtype == np.uint8:
            shape = gguf.quant_shape_from_byte_shape(shape, first_part.tensor_type)
        return (shape[0] * len(gguf_names), *shape[1:])

    def weight(self, name: str, shape: tuple[int, ...], rows: np.ndarray | None = None) -> np.ndarray:
        """Returns a tensor in the given shape, or only some of its rows."""
        gguf_names = self._gguf_names(name)
        # The largest tensors are the experts and those outside the blocks. They keep their order, so that single rows
        # can be read.
        keeps_order = "experts." in name or not gguf_names[0].startswith("blk.")
        if rows is not None and len(gguf_names) == 1 and keeps_order:
            return self._restore_values(name, self._read(gguf_names[0], rows))

        values = np.concatenate([self._read(gguf_name) for gguf_name in gguf_names]).reshape(shape)
        values = self._restore_row_order(name, values)
        values = self._restore_column_order(name, values)
        values = self._restore_values(name, values)
        return values if rows is None else values[rows]

    def lora(self, name: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns a matrix's A, and its B with the scale folded in.

        It returns None if the file lacks them, or if the parts of a split matrix do not share one A.
        """
        a_names = [f"{gguf_name}.lora_a" for gguf_name in self._gguf_names(name)]
        b_names = [f"{gguf_name}.lora_b" for gguf_name in self._gguf_names(name)]
        if not all(tensor_name in self._tensors for tensor_name in a_names + b_names):
            return None
        a, *other_copies = [self._read(a_name) for a_name in a_names]
        if not all(np.array_equal(a, copy) for copy in other_copies):
            return None
        b = np.concatenate([self._read(b_name) for b_name in b_names])

        alpha = self.settings.get("adapter.lora.alpha")
        rank = b.shape[-1]
        scale = alpha / rank if alpha else 1
        return self._restore_column_order(name, a), self._restore_row_order(name, b) * np.float32(scale)

    def rope(self, *, has_window: bool) -> Rope:
        """Returns the RoPE of a layer with or without a sliding window, within the context that the file gives."""
        settings = self.settings
        rotated_dims: int = settings.get("rope.dimension_count", 0)
        if has_window and "rope.freq_base_swa" in settings:
            rotated_dims = settings.get("rope.dimension_count_swa", rotated_dims)
            return make_rope({"rope_theta": settings["rope.freq_base_swa"]}, rotated_dims, 1)

        parameters = {
            "rope_theta": settings.get("rope.freq_base", _DEFAULT_ROPE_THETA),
            "rope_type": settings.get("rope.scaling.type"),
            "factor": settings.get("rope.scaling.factor"),
        }
        rope = make_rope(parameters, rotated_dims, settings.get("rope.scaling.original_context_length", 1))

        frequencies = rope.frequencies
        for divisors_name in ("rope_freqs.weight", "rope_factors_short.weight"):
            if divisors_name in self._tensors:
                frequencies = frequencies / self._read(divisors_name)
        long_frequencies = None
        if "rope_factors_long.weight" in self._tensors:
            long_frequencies = rope.frequencies / self._read("rope_factors_long.weight")
        magnitude = rope.magnitude * settings.get("rope.scaling.attn_factor", 1)
        return Rope(frequencies, magnitude, long_frequencies)

    def as_weights(self, base: Weights, tower: Mapping[str, ComputedTensor]) -> Weights:
        """Returns the file's values for the base's text model and head, with a `tower`, so that macft can run them."""
        left_out = {name for name in base.other_parts() if not name.startswith("lm_head.")}
        tensors = {name: self._lazy_tensor(name, base.stored[name].shape) for name in base.stored.keys() - left_out}
        tensors |= tower
        config_json = {key: value for key, value in self._spec.config_json.items() if key in _CONFIG_KEYS_KEPT}
        spec = replace(self._spec.with_tensors(tensors), config_json=config_json)
        # In float32, one of a large model's blocks may take more memory than training it at 4 bits did.
        packed = {}
        for block in spec.blocks:
            for path, shape in block.matrices.items():
                name = f"{block.prefix}.{path}.weight"
                if self._can_stay_packed(name):
                    packed[name] = self._lazy_packed_weight(name, shape)
        return Weights(str(self._path), replace(spec, replaced_weights=packed))

    def _can_stay_packed(self, name: str) -> bool:
        """Tells whether a matrix is in one quantized type, with its columns in transformers' order."""
        first_type, *other_types = {self._tensors[gguf_name].tensor_type for gguf_name in self._gguf_names(name)}
        return first_type in BITS_BY_TYPE and not other_types and _REORDERED_COLUMNS not in name

    def _lazy_packed_weight(self, name: str, shape: tuple[int, ...]) -> StoredWeight:
        parts = [self._tensors[gguf_name] for gguf_name in self._gguf_names(name)]
        tensor_type = parts[0].tensor_type

        def read(rows: np.ndarray | None) -> Quantized:
            encoded = np.concatenate([part.location.read() for part in parts]).reshape(*shape[:-1], -1)
            weight = as_quantized(self._restore_row_order(name, encoded), tensor_type)
            return weight if rows is None else weight[rows]

        bits = BITS_BY_TYPE[tensor_type]
        return StoredWeight(shape, read, estimated_packed_bytes(math.prod(shape), bits, _SCALE_BITS_PER_WEIGHT), bits)

    def _lazy_tensor(self, name: str, shape: tuple[int, ...]) -> ComputedTensor:
        """Returns a tensor that is read when it is needed, in the layout of a Hugging Face checkpoint."""
        is_transposed = self._spec.family.transposed and len(shape) == 2
        if is_transposed and self._gguf_names(name)[0].startswith("blk."):
            return ComputedTensor(shape[::-1], lambda _: self.weight(name, shape).T)
        return ComputedTensor(shape, partial(self.weight, name, shape))

    def _restore_values(self, name: str, values: np.ndarray) -> np.ndarray:
        """Undoes what llama.cpp's files fold into norms and into a state-space layer's decay."""
        gguf_name = self._gguf_names(name)[0]
        is_norm = gguf_name.endswith("norm.weight") and "ssm_norm" not in gguf_name
        if is_norm and self._gguf_architecture in _ADDS_ONE_TO_NORMS:
            return values - 1
        if gguf_name.endswith("ssm_a"):
            with np.errstate(invalid="ignore"):
                return np.log(-values)
        return values

    def _restore_row_order(self, name: str, values: np.ndarray) -> np.ndarray:
        gguf_name = self._gguf_names(name)[0]
        if self._gguf_architecture in _HAS_INTERLEAVED_ROPE and re.search(r"attn_[qk]\.", gguf_name):
            # In the file, a head's features 2i and 2i + 1 rotate together. In transformers, the ith of each half do.
            heads = values.reshape(-1, attention_head_dim(self._spec), *values.shape[1:])
            return np.concatenate([heads[:, 0::2], heads[:, 1::2]], axis=1).reshape(values.shape)
        if ".linear_attn." not in name or re.search("ssm_(out|norm)", gguf_name):
            return values

        # The rows of the value heads come last.
        config = self._spec.config
        rows_per_head = 1 if re.search("ssm_(a|dt|beta)", gguf_name) else config.linear_value_head_dim
        values_start = len(values) - config.linear_num_value_heads * rows_per_head
        return np.concatenate([values[:values_start], self._group_by_key_head(values[values_start:], axis=0)])

    def _restore_column_order(self, name: str, values: np.ndarray) -> np.ndarray:
        if _REORDERED_COLUMNS in name:
            return self._group_by_key_head(values, axis=1)
        return values

    def _group_by_key_head(self, values: np.ndarray, axis: int) -> np.ndarray:
        """Brings the value heads of each key head together. In the file, value head i has key head i % key_heads."""
        config = self._spec.config
        key_heads = config.linear_num_key_heads
        value_heads = np.split(values, config.linear_num_value_heads, axis)
        grouped = []
        for key_head in range(key_heads):
            grouped += value_heads[key_head::key_heads]
        return np.concatenate(grouped, axis)

    def _read(self, gguf_name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """Reads and decodes a tensor by the file's name for it, in the file's layout."""
        self.unread_names.discard(gguf_name)
        tensor = self._tensors[gguf_name]
        encoded = tensor.location.read() if rows is None else tensor.location.rows(rows)
        return gguf.dequantize(encoded, tensor.tensor_type)

"""How llama.cpp holds a vision tower in its projector file: the header's settings, and each tensor's name and axes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from macft.convert.tower import check_per_layer_inputs
from macft.errors import MacftError, listing
from macft.models.configs import setting
from macft.models.families.family import Pairs
from macft.models.spec import ModelSpec
from macft.models.vision.facts import TowerKind, Vision

if TYPE_CHECKING:
    from transformers.image_processing_backends import PilBackend

ProjectorSettings = dict[str, bool | int | float | str | list[float] | list[bool]]
"""Values for the header, by their keys without `clip.vision.` in front."""

_CHANNELS = 3
_QWEN_NORM_EPSILON = 1e-6  # transformers does not read it from the config.
_GEMMA4_UNUSED_IMAGE_SIZE = 224  # The key is required, although this tower takes images of any size.
# Gemma 4's processor fills its budget of tokens as well as an image's shape allows. llama.cpp takes a range.
_GEMMA4_LEAST_SHARE_OF_BUDGET = 0.9


@dataclass(frozen=True)
class _ProjectorFamily:
    """How llama.cpp runs one kind of tower."""

    name: str
    """llama.cpp's name for the kind of projector."""
    tensor_names: Pairs
    """A regular expression for a part of transformers' name, and its replacement. Each is applied in turn."""
    settings: Callable[[Vision, PilBackend], ProjectorSettings]
    """The settings that it needs beyond those which all towers have."""
    assumed_config: dict[str, object]
    """Keys of the tower's config that llama.cpp does not read, with the values that it assumes for them."""
    rope_theta: float | None = None
    warning: str | None = None
    """What a user must know before running it there."""


def _idefics3_settings(vision: Vision, processor: PilBackend) -> ProjectorSettings:
    tile_side = vision.config.image_size
    settings: ProjectorSettings = {"image_size": tile_side, "projector.scale_factor": vision.merge_size}
    # With this key, llama.cpp shows the model even a single tile twice: as a tile, and as the whole picture.
    if processor.do_image_splitting and processor.size.longest_edge > tile_side:
        settings["preproc_image_size"] = processor.size.longest_edge
    return settings


def _gemma3_settings(vision: Vision, _processor: PilBackend) -> ProjectorSettings:
    return {"image_size": vision.config.image_size, "projector.scale_factor": vision.merge_size}


def _qwen_settings(vision: Vision, processor: PilBackend) -> ProjectorSettings:
    config = vision.config
    return {
        "image_size": math.isqrt(config.num_position_embeddings) * vision.patch_size,
        "spatial_merge_size": vision.merge_size,
        "is_deepstack_layers": [index in _deepstack_blocks(vision) for index in range(config.depth)],
        "image_min_pixels": processor.size.shortest_edge,
        "image_max_pixels": processor.size.longest_edge,
    }


def _gemma4_settings(vision: Vision, processor: PilBackend) -> ProjectorSettings:
    token_pixels = (vision.patch_size * vision.merge_size) ** 2
    return {
        "image_size": _GEMMA4_UNUSED_IMAGE_SIZE,
        "projector.scale_factor": vision.merge_size,
        "image_min_pixels": round(_GEMMA4_LEAST_SHARE_OF_BUDGET * processor.max_soft_tokens) * token_pixels,
        "image_max_pixels": processor.max_soft_tokens * token_pixels,
    }


def _deepstack_blocks(vision: Vision) -> list[int]:
    """Returns the tower's blocks whose outputs become deepstack features."""
    if not vision.deepstack_layers:
        return []
    return list(vision.config.deepstack_visual_indexes)


_BLOCK_NAMES = (
    (r"^.*\.(?:layers|blocks)\.(\d+)\.", r"v.blk.\1."),
    (r"self_attn\.([qkv])_proj", r"attn_\1"),
    (r"self_attn\.(?:o|out)_proj", "attn_out"),
)
_SIGLIP_NAMES = (
    *_BLOCK_NAMES,
    (r"layer_norm(\d)", r"ln\1"),
    (r"mlp\.fc1", "ffn_up"),
    (r"mlp\.fc2", "ffn_down"),
    (r"^.*\.(patch|position)_embedding\.", r"v.\1_embd."),
    (r"^.*\.post_layernorm\.", "v.post_ln."),
    (r"^.*\.modality_projection\.proj\.", "mm.model.fc."),
    (r"^.*\.mm_input_projection_weight", "mm.input_projection.weight"),
    (r"^.*\.mm_soft_emb_norm\.", "mm.soft_emb_norm."),
)
_QWEN_NAMES = (
    *_BLOCK_NAMES,
    (r"attn\.qkv", "attn_qkv"),
    (r"attn\.proj", "attn_out"),
    (r"norm([12])", r"ln\1"),
    (r"mlp\.linear_fc1", "ffn_up"),
    (r"mlp\.linear_fc2", "ffn_down"),
    (r"^.*\.patch_embed\.proj\.", "v.patch_embd."),
    (r"^.*\.pos_embed\.", "v.position_embd."),
    (r"^.*\.merger\.norm\.", "v.post_ln."),
    (r"^.*\.merger\.linear_fc1\.", "mm.0."),
    (r"^.*\.merger\.linear_fc2\.", "mm.2."),
    (r"^.*\.deepstack_merger_list\.(\d+)\.(?:linear_)?", r"v.deepstack.\1."),
)
_GEMMA4_NAMES = (
    *_BLOCK_NAMES,
    (r"\.linear\.", "."),
    (r"self_attn\.([qk]_norm)", r"attn_\1"),
    (r"mlp\.(gate|up|down)_proj", r"ffn_\1"),
    ("input_layernorm", "ln1"),
    ("post_attention_layernorm", "attn_post_norm"),
    ("pre_feedforward_layernorm", "ln2"),
    ("post_feedforward_layernorm", "ffn_post_norm"),
    (r"^.*\.patch_embedder\.input_proj\.", "v.patch_embd."),
    (r"^.*\.position_embedding_table", "v.position_embd.weight"),
    (r"^.*\.(std_bias|std_scale)", r"v.\1"),
    (r"^.*\.embedding_projection\.", "mm.input_projection."),
)

_TANH_GELU = "gelu_pytorch_tanh"
_SIGLIP_CONFIG: dict[str, object] = {"hidden_act": _TANH_GELU, "num_channels": _CHANNELS}
_FAMILIES: dict[TowerKind, _ProjectorFamily] = {
    "idefics3": _ProjectorFamily("idefics3", _SIGLIP_NAMES, _idefics3_settings, _SIGLIP_CONFIG),
    "gemma3": _ProjectorFamily("gemma3", _SIGLIP_NAMES, _gemma3_settings, _SIGLIP_CONFIG),
    "qwen": _ProjectorFamily(
        "qwen3vl_merger",
        _QWEN_NAMES,
        _qwen_settings,
        {"hidden_act": _TANH_GELU, "in_channels": _CHANNELS, "spatial_merge_size": 2, "temporal_patch_size": 2},
        rope_theta=10_000.0,
    ),
    "gemma4": _ProjectorFamily(
        "gemma4v",
        _GEMMA4_NAMES,
        _gemma4_settings,
        {"hidden_activation": _TANH_GELU},
        rope_theta=100.0,
        warning=(
            "Use a llama.cpp from after September 2026 for images. Build 9222 has this projector's norm in the wrong "
            "place, and lets an image's tokens see each other where the model does not, which harms E2B and E4B most."
        ),
    ),
}
# These are looked up or convolved. llama.cpp takes float16 only for what it multiplies by as a matrix.
_FLOAT32_MATRICES = ("v.patch_embd.", "v.position_embd.")


class ProjectorLayout:
    """Converts one model's tower from transformers' layout to llama.cpp's.

    Making one refuses a tower that llama.cpp would compute otherwise than transformers does.
    """

    def __init__(self, spec: ModelSpec) -> None:
        assert spec.vision
        self._spec = spec
        self._vision = spec.vision
        self._family = _FAMILIES[spec.vision.kind]
        check_per_layer_inputs(spec, "llama.cpp")
        ignored_keys = self._ignored_config_keys()
        if ignored_keys:
            raise MacftError(
                f"GGUF is not written for this {spec.model_type} model: llama.cpp would ignore its vision tower's "
                f"{listing(ignored_keys)}."
            )

    @property
    def warning(self) -> str | None:
        return self._family.warning

    def header(self, processor: PilBackend) -> ProjectorSettings:
        """Returns the header's settings by their whole keys. `processor` is transformers' image processor."""
        config = self._vision.config
        settings: ProjectorSettings = {
            "patch_size": self._vision.patch_size,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "block_count": setting(config, "num_hidden_layers", "depth"),
            "projection_dim": self._spec.hidden_size,
            "attention.head_count": setting(config, "num_attention_heads", "num_heads"),
            "attention.layer_norm_epsilon": setting(
                config, "layer_norm_eps", "rms_norm_eps", default=_QWEN_NORM_EPSILON
            ),
        }
        settings |= _normalization(processor)
        settings |= self._family.settings(self._vision, processor)
        header: ProjectorSettings = {
            "clip.has_vision_encoder": True,
            "clip.projector_type": self._family.name,
            "clip.use_gelu": True,
        }
        return header | {f"clip.vision.{key}": value for key, value in settings.items()}

    def tensors(self, name: str, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the file's tensors, by their names and in float32, for one of transformers' in float32."""
        gguf_name = self._gguf_name(name)
        if gguf_name == "v.patch_embd.weight" and values.ndim == 5:
            # Qwen's convolution spans two frames, and llama.cpp has a kernel for each.
            yield gguf_name, values[:, :, 0]
            yield f"{gguf_name}.1", values[:, :, 1]
        elif gguf_name == "v.patch_embd.weight" and values.ndim == 2:
            # Gemma 4's linear layer on (row, column, channel) becomes a convolution.
            side = self._vision.patch_size
            yield gguf_name, values.reshape(-1, side, side, _CHANNELS).transpose(0, 3, 1, 2)
        elif gguf_name == "mm.soft_emb_norm.weight":
            yield gguf_name, values + 1
        else:
            yield gguf_name, np.atleast_1d(values)

    def is_float16(self, name: str, shape: tuple[int, ...]) -> bool:
        """Tells whether one of transformers' tensors is stored in float16."""
        return len(shape) == 2 and not self._gguf_name(name).startswith(_FLOAT32_MATRICES)

    def _gguf_name(self, name: str) -> str:
        gguf_name = name
        for pattern, replacement in self._family.tensor_names:
            gguf_name = re.sub(pattern, replacement, gguf_name)
        if not gguf_name.startswith(("v.", "mm.")):
            raise MacftError(f"GGUF has no place for the tensor {name}.")
        # transformers numbers the deepstack mergers in turn, and llama.cpp by the block that each follows.
        deepstack = re.fullmatch(r"v\.deepstack\.(\d+)\.(.*)", gguf_name)
        if deepstack:
            block = _deepstack_blocks(self._vision)[int(deepstack[1])]
            return f"v.deepstack.{block}.{deepstack[2]}"
        return gguf_name

    def _ignored_config_keys(self) -> list[str]:
        config = self._vision.config
        assumed = dict(self._family.assumed_config)
        heads = setting(config, "num_attention_heads", "num_heads")
        assumed |= {"head_dim": config.hidden_size // heads, "num_key_value_heads": heads}
        keys = [key for key, value in assumed.items() if getattr(config, key, value) != value]
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_theta", self._family.rope_theta) != self._family.rope_theta:
            keys.append("rope_theta")
        return keys


def _normalization(processor: PilBackend) -> ProjectorSettings:
    """Returns each channel's mean and standard deviation, for pixels from 0 to 1 as llama.cpp has them."""
    mean = np.zeros(_CHANNELS)
    std = np.ones(_CHANNELS)
    if processor.do_normalize:
        mean += processor.image_mean
        std *= processor.image_std
    largest_pixel = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    return {"image_mean": (mean / largest_pixel).tolist(), "image_std": (std / largest_pixel).tolist()}

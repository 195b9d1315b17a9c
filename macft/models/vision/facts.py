"""`Vision`: how a model takes images, as its config and its family say."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from macft.models.blocks import Attention

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

TowerKind = Literal["idefics3", "qwen", "gemma3", "gemma4"]
Bidirectional = Literal["none", "all", "sliding"]

# transformers' values for a config that has no `mrope_section`.
_QWEN3_VL_MROPE_SECTION = (24, 20, 20)
_QWEN3_5_MROPE_SECTION = (11, 11, 10)


@dataclass(frozen=True, eq=False)
class Vision:
    """The facts about a model's vision tower, and what its text model needs for an image's tokens.

    An image's features are one array, (tokens, 1 + deepstack_layers, hidden_size). The first of each token's vectors
    takes the place of its embedding, after any scaling of embeddings. The others are the deepstack features.
    """

    kind: TowerKind
    """The architecture of the tower and its projector. Several model types may share one."""
    config: PreTrainedConfig
    """transformers' config of the tower."""
    image_token_id: int
    """The placeholder that stands in the text for each of an image's tokens."""
    merge_size: int
    """The side of the square of patches that becomes one token."""
    tower: str
    """transformers' name for the tower."""
    projector: str | None = None
    """transformers' name for the projector, unless it is a part of the tower."""
    mrope_section: tuple[int, ...] | None = None
    """For M-RoPE, how many of rope's frequencies follow time, the row and the column. They are interleaved."""
    deepstack_layers: int = 0
    """The number of the text model's first blocks to whose output an image's further features are added."""
    bidirectional: Bidirectional = "none"
    """The text model's blocks in which an image's tokens all see each other, within any sliding window."""
    embedding_scale: float = 1.0
    """The factor by which the text model multiplies its tokens' embeddings, and not an image's features."""

    @property
    def patch_size(self) -> int:
        return int(self.config.patch_size)

    @property
    def modules(self) -> tuple[str, ...]:
        """The names of the tower and, if it is a module of its own, the projector."""
        if self.projector:
            return (self.tower, self.projector)
        return (self.tower,)

    def is_bidirectional_in(self, attention: Attention) -> bool:
        """Tells whether an image's tokens all see each other in a block of the text model that has this attention."""
        if self.bidirectional == "sliding":
            return attention.window is not None
        return self.bidirectional == "all"

    def holds(self, name: str) -> bool:
        """Tells whether a module or a tensor, by transformers' name, is a part of the tower or the projector."""
        return any(name.startswith(f"{module}.") for module in self.modules)


def _idefics3(config: PreTrainedConfig) -> Vision:
    return Vision(
        "idefics3",
        config.vision_config,
        config.image_token_id,
        merge_size=config.scale_factor,
        tower="model.vision_model",
        projector="model.connector",
    )


def _qwen(config: PreTrainedConfig, default_section: tuple[int, ...], deepstack_layers: int) -> Vision:
    return Vision(
        "qwen",
        config.vision_config,
        config.image_token_id,
        merge_size=config.vision_config.spatial_merge_size,
        tower="model.visual",
        mrope_section=tuple(config.text_config.rope_parameters.get("mrope_section", default_section)),
        deepstack_layers=deepstack_layers,
    )


def _qwen3_vl(config: PreTrainedConfig) -> Vision:
    return _qwen(config, _QWEN3_VL_MROPE_SECTION, len(config.vision_config.deepstack_visual_indexes))


def _qwen3_5(config: PreTrainedConfig) -> Vision:
    return _qwen(config, _QWEN3_5_MROPE_SECTION, deepstack_layers=0)


def _gemma3(config: PreTrainedConfig) -> Vision:
    patches_per_side = config.vision_config.image_size // config.vision_config.patch_size
    return Vision(
        "gemma3",
        config.vision_config,
        config.image_token_id,
        merge_size=patches_per_side // math.isqrt(config.mm_tokens_per_image),
        tower="model.vision_tower",
        projector="model.multi_modal_projector",
        bidirectional="all",
        embedding_scale=math.sqrt(config.text_config.hidden_size),
    )


def _gemma4(config: PreTrainedConfig) -> Vision:
    is_bidirectional = config.text_config.use_bidirectional_attention == "vision"
    return Vision(
        "gemma4",
        config.vision_config,
        config.image_token_id,
        merge_size=config.vision_config.pooling_kernel_size,
        tower="model.vision_tower",
        projector="model.embed_vision",
        bidirectional="sliding" if is_bidirectional else "none",
        embedding_scale=math.sqrt(config.text_config.hidden_size),
    )


VISION_FAMILIES: dict[str, Callable[[PreTrainedConfig], Vision]] = {
    "idefics3": _idefics3,
    "smolvlm": _idefics3,
    "qwen3_vl": _qwen3_vl,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}
"""The model types whose images macft reads, each with the function that takes its facts from its config."""


def vision_of(config: PreTrainedConfig) -> Vision | None:
    """Returns the facts for a whole model's config, or None if macft cannot give that model images."""
    if config.model_type not in VISION_FAMILIES or config.vision_config is None:
        return None
    return VISION_FAMILIES[config.model_type](config)

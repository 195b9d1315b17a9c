"""`Family`: how the models of one `model_type` differ from the usual.

The libraries own the architectures, so most families state only a few names and config keys.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from macft.json_types import JsonObject

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Pairs = tuple[tuple[str, str], ...]
"""Replacements in names, each as (old, new). `renamed` takes them literally, with ^ for the start of a name."""


@dataclass(frozen=True)
class ClassifierHead:
    """The layers of `output(norm(activation(dense(pooled))))`, under the names that transformers gives them."""

    output: str = "score"
    dense: str | None = None
    activation: str | None = None
    """The function's name, or that of the config key that holds it."""
    saved_modules: tuple[str, ...] = ("score",)
    """What PEFT's `modules_to_save` must list for this head."""
    norm: str | None = None
    has_bias: bool = True
    """Whether the output layer has a bias."""


LINEAR_CLASSIFIER = ClassifierHead("classifier", saved_modules=("classifier",))
"""The token head of most encoders, and of the decoders that are older than Llama."""


@dataclass(frozen=True)
class ShapeHints:
    """What is needed to derive a block's weights from the config alone, for a plan that downloads nothing."""

    modules: Pairs = ()
    """Regular expressions and their replacements, which turn Llama's names for linear layers into this family's.

    Layers that end up with the same name are one fused layer. One whose name ends up empty does not exist.
    """
    norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    gated_attention: bool = False
    """Whether attention has an output gate, of the same size as the queries."""


class SplitLinear(NamedTuple):
    """A linear layer of transformers' that mlx-lm holds as two."""

    fused: str
    first: str
    second: str


@dataclass(frozen=True)
class MlxFamily:
    """How mlx-lm's model of a family differs from transformers'."""

    refusal: str | None = None
    """The reason why the family cannot run on MLX, if it cannot."""

    # Names and weights.
    model_type: str | None = None
    """The type of the larger model, where mlx-lm knows the text model only as a part of that."""
    root: str | None = None
    """mlx-lm's name for the text model without its head."""
    has_text_model_only: bool = False
    """Whether mlx-lm lacks the multimodal type, so that its text model is built alone. The names are then mlx-vlm's."""
    names: Pairs = ()
    """Parts of transformers' names, each with what mlx-lm has in its place."""
    split_linear: SplitLinear | None = None
    shifted_norms: str = ""
    """A pattern for the norms to whose weights mlx-lm adds one."""
    needs_unused_tensors: bool = False
    """Whether mlx-lm refuses a checkpoint without the family's `unused` tensors."""

    # The config.
    config_keys: Callable[[JsonObject], JsonObject] = lambda _config: {}
    """Derives the keys that mlx-lm reads from the text model's config as transformers has it."""
    handled_keys: tuple[str, ...] = ()
    """Config keys that mlx-lm does not read, and that are taken care of all the same."""
    required_values: tuple[tuple[str, object], ...] = ()
    """Config keys that mlx-lm gets right at one value only, each with that value."""

    # The computation.
    has_sliding_window: bool = False
    """Whether stock mlx-lm heeds the sliding window."""
    keeps_rope: bool = False
    """Whether mlx-lm's rope is left in place, and not replaced with one that has transformers' frequencies."""
    activation: str | None = None
    """The activation that mlx-lm uses whatever the config says, where macft can put another in its place."""
    embedding_factor: Callable[[PreTrainedConfig], float] = lambda _config: 1.0
    """Gives the factor on the embeddings that makes mlx-lm's scale equal to transformers'."""
    norm_eps: tuple[tuple[str, float], ...] = ()
    """The norms to which transformers gives another epsilon than the config's, each with that epsilon."""


@dataclass(frozen=True)
class Family:
    """The facts about a model family that neither its config nor its tensors show.

    macft names each tensor as transformers and PEFT do in memory. GGUF's facts are in `convert/gguf/families.py`.
    """

    verified: bool = True
    """Whether macft's tests cover it. If not, each model is checked as it loads."""
    refusal: str | None = None
    """The reason why macft cannot run it, if it cannot."""
    unsupported: tuple[str, ...] = ()
    """Config keys that must be off."""

    # The computation.
    is_encoder: bool = False
    head: ClassifierHead = ClassifierHead(has_bias=False)
    """The head of transformers' class for sequence classification."""
    token_head: ClassifierHead = ClassifierHead()
    """The head of its class for token classification."""
    overflows_float16: bool = False
    has_sinks: bool = False
    """Whether each head's softmax has a learned term that belongs to no token."""
    runs_on_distinct_tokens: bool = True
    """Whether macft's attention can replace the library's, so that blocks run on a flat list of tokens.

    If not, they see padded rows.
    """
    ignores_partial_rotary_factor: bool = False
    """Whether transformers rotates entire heads, whatever the config says."""
    offset_positions: bool = False
    """Whether position ids start after the padding index, as RoBERTa's do."""
    logit_scale: Callable[[PreTrainedConfig], float] = lambda _config: 1.0

    # Names and weights.
    root: str | None = None
    """The name of the text model without its head, where it is not the usual one."""
    layers: str = "layers"
    """The name of the list of blocks within the root."""
    checkpoint_names: Pairs = ()
    """Parts of transformers' names, each with what checkpoints have in its place."""
    unused: Callable[[PreTrainedConfig, int], str] = lambda _config, _layer: ""
    """Gives a pattern for a layer's tensors that checkpoints hold and the model never reads."""
    unadapted: tuple[str, ...] = ()
    """Linear layers that `targets: all` leaves out, since PEFT or mlx-lm cannot adapt them."""
    transposed: bool = False
    """Whether linear layers are stored as (inputs, outputs)."""
    interleaved_experts: bool = False
    """Whether the experts are stored transposed, with the gate's and the up projection's outputs in turn."""

    shapes: ShapeHints = ShapeHints()
    mlx: MlxFamily = MlxFamily()

    def is_unused(self, config: PreTrainedConfig, name: str, layer: int) -> bool:
        """Tells whether the model never reads this tensor. `layer` is -1 for one outside the blocks."""
        pattern = self.unused(config, layer)
        return bool(pattern and re.search(pattern, name))


def renamed(name: str, pairs: Pairs, *, backward: bool = False) -> str:
    """Applies each replacement once, in order. With `backward`, undoes them."""
    if backward:
        pairs = tuple((new, old) for old, new in reversed(pairs))
    name = f"^{name}"
    for old, new in pairs:
        name = name.replace(old, new, 1)
    return name.removeprefix("^")

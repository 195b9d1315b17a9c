"""What an entry may say about a family. The libraries own its architecture, so most entries say little."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Head:
    """A classifier: `output(norm(activation(dense(pooled))))`, under the names that transformers gives the layers."""

    output: str = "score"
    dense: str | None = None
    activation: str | None = None
    """The function's name, or that of the config key that holds it."""
    saved_modules: tuple[str, ...] = ("score",)
    norm: str | None = None


@dataclass(frozen=True)
class Family:
    """macft names each tensor as transformers and PEFT do in memory. In `Pairs`, ^ is the start of a name."""

    verified: bool = True
    refusal: str | None = None
    is_encoder: bool = False
    head: Head = Head()
    unsupported: tuple[str, ...] = ()
    """Config keys that must be off."""
    overflows_float16: bool = False
    has_sinks: bool = False
    """Whether each head's softmax has a learned term that belongs to no token."""
    flat: bool = True
    """Whether macft's attention can take the place of the library's. If not, blocks see padded rows."""
    rotates_whole_heads: bool = False
    """Whether transformers ignores its `partial_rotary_factor`."""
    offset_positions: bool = False
    """RoBERTa's positions start after the padding index."""
    logit_scale: Callable[[Any], float] = lambda _: 1.0

    # Names.
    root: str | None = None
    layers: str = "layers"
    published: Pairs = ()
    """Parts of names, and what checkpoints have in their place."""
    unused: Callable[[Any, int], str] = lambda _config, _layer: ""
    """A pattern for tensors that checkpoints hold and the model never reads. The layer is -1 outside the blocks."""
    unadapted: tuple[str, ...] = ()
    """Linear layers that `targets: all` leaves out, since PEFT or mlx-lm cannot adapt them."""
    transposed: bool = False
    """Whether linear layers are stored [inputs, outputs]."""
    interleaved_experts: bool = False
    """Whether the experts are stored transposed, with the gate's and the up projection's outputs in turn."""

    # For planning from a config alone.
    modules: Pairs = ()
    """Patterns that turn the usual linear layers' names into this family's. Two with one name are one layer."""
    norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    gated_attention: bool = False

    # mlx-lm.
    mlx_type: str | None = None
    mlx_root: str | None = None
    mlx_names: Pairs = ()
    mlx_halves: tuple[str, str, str] | None = None
    """A linear layer that mlx-lm may hold as two, and their names."""
    mlx_shifted: str = ""
    """A pattern for the norms to whose weights mlx-lm adds one."""
    mlx_config: Callable[[dict[str, Any]], dict[str, Any]] = lambda _: {}
    """The keys that mlx-lm reads, from those that transformers does."""
    mlx_handled: tuple[str, ...] = ()
    """Config keys that mlx-lm does not read, and that are taken care of all the same."""
    mlx_has_window: bool = False
    """Whether stock mlx-lm heeds the sliding window."""
    mlx_wants_unused: bool = False
    """Whether it refuses a checkpoint without the `unused` tensors."""
    mlx_keeps_rope: bool = False
    """Whether its rope is left in place, and not replaced with one of transformers' frequencies."""
    mlx_refusal: str | None = None
    mlx_needs: tuple[tuple[str, Any], ...] = ()
    """Config keys that mlx-lm gets right at one value only."""
    mlx_activation: str | None = None
    """The one that mlx-lm uses whatever the config says, where macft can put another in its place."""
    mlx_embedding_factor: Callable[[Any], float] = lambda _: 1.0
    mlx_norm_eps: tuple[tuple[str, float], ...] = ()
    """Norms to which transformers gives another epsilon than the config's."""


def renamed(name: str, pairs: Pairs, *, backward: bool = False) -> str:
    name = f"^{name}"
    for old, new in [pair[::-1] for pair in reversed(pairs)] if backward else pairs:
        name = name.replace(old, new, 1)
    return name.removeprefix("^")

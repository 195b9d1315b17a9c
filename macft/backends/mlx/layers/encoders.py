"""The encoders, which mlx-lm lacks, in its style and under transformers' names."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from macft.errors import MacftError, listing
from macft.models.architecture import Architecture

ACTIVATIONS = {"silu": nn.silu, "gelu": nn.gelu, "gelu_tanh": nn.gelu_approx, "relu": nn.relu, "tanh": mx.tanh}


def scaled_dot_product_attention(*_: Any, **__: Any) -> mx.array:
    """As in mlx-lm's models, macft's attention is bound to this name."""
    raise NotImplementedError


def activation_of(architecture: Architecture) -> Callable[[mx.array], mx.array]:
    if architecture.activation not in ACTIVATIONS:
        raise MacftError(
            f"The activation {architecture.activation} is not supported. These are: {listing(ACTIVATIONS)}."
        )
    return ACTIVATIONS[architecture.activation]


class Parts(nn.Module):
    def __init__(self, parts: dict[str, Any]) -> None:
        super().__init__()
        for path, part in parts.items():
            *parents, name = path.split(".")
            holder: Any = self
            for parent in parents:
                holder = holder.setdefault(parent, Parts({}))
            holder[name] = part

    def at(self, path: str) -> Any:
        found: Any = self
        for name in path.split("."):
            found = found[name]
        return found


class BertBlock(Parts):
    """RoBERTa, XLM-R, DistilBERT and DeBERTa share it, under other names."""

    def __init__(self, architecture: Architecture, eps: float) -> None:
        hidden, config = architecture.hidden_size, architecture.config
        inner = getattr(config, "intermediate_size", None) or config.hidden_dim
        linears = [name for _, name in architecture.family.modules[1:]]
        is_distilled = architecture.model_type == "distilbert"
        norms = (
            ["sa_layer_norm", "output_layer_norm"]
            if is_distilled
            else ["attention.output.LayerNorm", "output.LayerNorm"]
        )
        sizes = [(hidden, hidden)] * 4 + [(hidden, inner), (inner, hidden)]
        super().__init__(
            {path: nn.Linear(*size) for path, size in zip(linears, sizes)}
            | {path: nn.LayerNorm(hidden, eps) for path in norms}
        )
        self.paths, self.heads, self.activation = (
            " ".join(linears + norms),
            config.num_attention_heads,
            activation_of(architecture),
        )

    def __call__(self, x: mx.array, *more: Any) -> mx.array:
        *projections, output, up, down, first_norm, second_norm = map(self.at, self.paths.split())
        x = first_norm(x + output(self.attend(projections, x, *more).swapaxes(1, 2).flatten(2)))
        return second_norm(x + down(self.activation(up(x))))

    def attend(self, projections: list[Any], x: mx.array, *_: Any) -> mx.array:
        q, k, v = (self.as_heads(linear(x)) for linear in projections)
        return scaled_dot_product_attention(q, k, v, None, q.shape[3] ** -0.5, None)

    def as_heads(self, x: mx.array) -> mx.array:
        return mx.unflatten(x, 2, (self.heads, -1)).swapaxes(1, 2)


class DebertaBlock(BertBlock):
    def attend(self, projections: list[Any], x: mx.array, *more: Any) -> mx.array:
        """A score adds what the query makes of the key's relative position, and the key of the query's."""
        relative, buckets, real = more
        q, k, v = (self.as_heads(linear(x)).astype(mx.float32) for linear in projections)
        position_queries, position_keys = (self.as_heads(linear(relative[None])) for linear in projections[:2])
        scale, buckets = (3 * q.shape[3]) ** -0.5, mx.stop_gradient(buckets)
        to_position = mx.take_along_axis((q * scale) @ position_keys.swapaxes(2, 3), buckets[None, None], axis=3)
        from_position = mx.take_along_axis((k * scale) @ position_queries.swapaxes(2, 3), buckets.T[None, None], axis=3)
        scores = (q * scale) @ k.swapaxes(2, 3) + to_position + from_position.swapaxes(2, 3)
        return (mx.softmax(mx.where(real[:, None, None], scores, -mx.inf), axis=-1) @ v).astype(x.dtype)


class Bert(Parts):
    def __init__(self, architecture: Architecture) -> None:
        config, hidden = architecture.config, architecture.hidden_size
        eps = getattr(config, "layer_norm_eps", 1e-12)
        rows = {"word": config.vocab_size, "position": config.max_position_embeddings}
        rows |= {"token_type": config.type_vocab_size} if hasattr(config, "type_vocab_size") else {}
        parts: dict[str, Any] = {
            f"embeddings.{kind}_embeddings": nn.Embedding(size, hidden) for kind, size in rows.items()
        }
        blocks = [BertBlock(architecture, eps) for _ in range(architecture.num_layers)]
        super().__init__(
            parts | {"embeddings.LayerNorm": nn.LayerNorm(hidden, eps), architecture.family.layers: blocks}
        )
        self.layers_path = architecture.family.layers

    def __call__(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        embeddings = self.embeddings
        x = embeddings.word_embeddings(tokens) + embeddings.position_embeddings(cache[0].offset[:, None])
        if "token_type_embeddings" in embeddings:
            x = x + embeddings.token_type_embeddings.weight[0]
        x = embeddings.LayerNorm(x)
        for block in self.at(self.layers_path):
            x = block(x)
        return x


class Deberta(Parts):
    def __init__(self, architecture: Architecture) -> None:
        config, hidden, eps = architecture.config, architecture.hidden_size, architecture.config.layer_norm_eps
        wanted = {"relative_attention": True, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
        wrong = [key for key, value in wanted.items() if getattr(config, key, None) != value]
        wrong += ["pos_att_type"] * (set(config.pos_att_type or ()) != {"c2p", "p2c"})
        if wrong or getattr(config, "position_buckets", -1) < 1:
            raise MacftError(f"On MLX, macft runs DeBERTa-v3, whose {listing(wrong or ['position_buckets'])} differs.")
        parts = {
            "embeddings.word_embeddings": nn.Embedding(config.vocab_size, hidden),
            "embeddings.LayerNorm": nn.LayerNorm(hidden, eps),
            "encoder.rel_embeddings": nn.Embedding(2 * config.position_buckets, hidden),
            "encoder.LayerNorm": nn.LayerNorm(hidden, eps),
            "encoder.layer": [DebertaBlock(architecture, eps) for _ in range(architecture.num_layers)],
        }
        super().__init__(parts)
        self.span = config.position_buckets
        self.furthest = config.max_relative_positions if config.max_relative_positions > 0 else architecture.context

    def __call__(self, tokens: mx.array, real: mx.array) -> mx.array:
        x, encoder = self.embeddings.LayerNorm(self.embeddings.word_embeddings(tokens)), self.encoder
        relative, buckets = encoder.LayerNorm(encoder.rel_embeddings.weight), mx.array(self._buckets(tokens.shape[1]))
        for block in encoder.layer:
            x = block(x, relative, buckets, real)
        return x

    def _buckets(self, length: int) -> np.ndarray:
        """[queries, keys]. Near positions have one each, and far ones share theirs, on a log scale."""
        behind, near = np.arange(length)[:, None] - np.arange(length), self.span // 2
        ratio = np.maximum(np.abs(behind), near).astype(np.float32) / np.float32(near)
        far = np.ceil(np.log(ratio) / np.float32(math.log((self.furthest - 1) / near)) * np.float32(near - 1)) + near
        buckets = np.where(np.abs(behind) <= near, behind, far * np.sign(behind))
        return np.clip(buckets + self.span, 0, 2 * self.span - 1).astype(np.int32)


class ModernBertBlock(Parts):
    def __init__(self, architecture: Architecture, index: int) -> None:
        config, hidden, inner = architecture.config, architecture.hidden_size, architecture.config.intermediate_size
        sizes = {"attn.Wqkv": (hidden, 3 * hidden), "attn.Wo": (hidden, hidden)}
        sizes |= {"mlp.Wi": (hidden, 2 * inner), "mlp.Wo": (inner, hidden)}
        norms = {
            name: nn.LayerNorm(hidden, config.norm_eps, bias=config.norm_bias) for name in ("attn_norm", "mlp_norm")
        }
        super().__init__({path: nn.Linear(*size) for path, size in sizes.items()} | norms)
        if index == 0:  # The embeddings have just been normed.
            self.attn_norm = nn.Identity()
        self.heads, self.activation = config.num_attention_heads, activation_of(architecture)
        self.rope = nn.RoPE(hidden // self.heads)

    def __call__(self, x: mx.array, positions: mx.array) -> mx.array:
        q, k, v = mx.split(
            mx.unflatten(self.attn.Wqkv(self.attn_norm(x)), 2, (3 * self.heads, -1)).swapaxes(1, 2), 3, 1
        )
        q, k = self.rope(q, positions), self.rope(k, positions)
        x = x + self.attn.Wo(
            scaled_dot_product_attention(q, k, v, None, q.shape[3] ** -0.5, None).swapaxes(1, 2).flatten(2)
        )
        value, gate = mx.split(self.mlp.Wi(self.mlp_norm(x)), 2, axis=-1)
        return x + self.mlp.Wo(self.activation(value) * gate)


class ModernBert(Parts):
    def __init__(self, architecture: Architecture) -> None:
        config, hidden = architecture.config, architecture.hidden_size
        norms = {
            name: nn.LayerNorm(hidden, config.norm_eps, bias=config.norm_bias)
            for name in ("embeddings.norm", "final_norm")
        }
        blocks = [ModernBertBlock(architecture, index) for index in range(architecture.num_layers)]
        super().__init__(
            norms | {"embeddings.tok_embeddings": nn.Embedding(config.vocab_size, hidden), "layers": blocks}
        )

    def __call__(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        x = self.embeddings.norm(self.embeddings.tok_embeddings(tokens))
        for block in self.layers:
            x = block(x, cache[0].offset)
        return self.final_norm(x)


def make_encoder(architecture: Architecture) -> nn.Module:
    kind = {"modernbert": ModernBert, "deberta-v2": Deberta}.get(architecture.model_type, Bert)
    return Parts({architecture.root: kind(architecture)})

"""BERT, MPNet, DeBERTa and ModernBERT, which mlx-lm lacks. They are in its style, under transformers' names."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from macft.backends.mlx.layers.flat_cache import TOKEN_TYPE_IDS, FlatCache
from macft.errors import MacftError, listing
from macft.models.spec import ModelSpec

ACTIVATIONS = {"silu": nn.silu, "gelu": nn.gelu, "gelu_tanh": nn.gelu_approx, "relu": nn.relu, "tanh": mx.tanh}
_BERT_LAYER_NORM_EPS = 1e-12
# transformers takes these for MPNet's relative positions, whatever the config says.
_MPNET_BUCKETS = 32
_MPNET_MAX_DISTANCE = 128


def make_encoder(spec: ModelSpec) -> nn.Module:
    """Builds the encoder with random weights, under the name that it has in the checkpoint."""
    encoder_class = {"modernbert": ModernBert, "deberta-v2": Deberta, "mpnet": MPNet}.get(spec.model_type, Bert)
    return ModuleTree({spec.root: encoder_class(spec)})


def scaled_dot_product_attention(*_args: object, **_kwargs: object) -> mx.array:
    """Marks where attention is called. As in mlx-lm's models, macft's attention is bound to this name."""
    raise NotImplementedError


def activation_of(spec: ModelSpec) -> Callable[[mx.array], mx.array]:
    """Returns the activation function that the model's config names."""
    if spec.activation not in ACTIVATIONS:
        raise MacftError(f"The activation {spec.activation} is not supported. These are: {listing(ACTIVATIONS)}.")
    return ACTIVATIONS[spec.activation]


class ModuleTree(nn.Module):
    """A module whose descendants are given by their dotted paths, so that they can have a checkpoint's names."""

    def __init__(self, descendants: Mapping[str, nn.Module | list[nn.Module]]) -> None:
        super().__init__()
        for path, descendant in descendants.items():
            *parent_names, name = path.split(".")
            parent = self
            for parent_name in parent_names:
                parent = parent.setdefault(parent_name, ModuleTree({}))
            parent[name] = descendant

    def get_submodule(self, path: str) -> Any:
        module = self
        for name in path.split("."):
            module = module[name]
        return module


class BertBlock(ModuleTree):
    """BERT's block. RoBERTa, XLM-R, DistilBERT, MPNet and DeBERTa share it, under other names."""

    def __init__(self, spec: ModelSpec, eps: float) -> None:
        config = spec.config
        hidden_size = spec.hidden_size
        intermediate_size = getattr(config, "intermediate_size", None) or config.hidden_dim

        # In order: query, key, value, attention's output, and the MLP's two layers.
        linear_paths = [path for _, path in spec.family.shapes.modules[1:]]
        linear_sizes = [(hidden_size, hidden_size)] * 4
        linear_sizes += [(hidden_size, intermediate_size), (intermediate_size, hidden_size)]
        norm_paths = ["attention.output.LayerNorm", "output.LayerNorm"]
        if spec.model_type == "distilbert":
            norm_paths = ["sa_layer_norm", "output_layer_norm"]
        if spec.model_type == "mpnet":
            norm_paths = ["attention.LayerNorm", "output.LayerNorm"]

        linears = {path: nn.Linear(*size) for path, size in zip(linear_paths, linear_sizes)}
        norms = {path: nn.LayerNorm(hidden_size, eps) for path in norm_paths}
        super().__init__(linears | norms)
        self.paths = " ".join(linear_paths + norm_paths)  # `nn.Module` would take a list for one of its children.
        self.num_heads = config.num_attention_heads
        self.activation = activation_of(spec)

    def __call__(self, x: mx.array, *attention_inputs: mx.array) -> mx.array:
        """Maps (rows, length, hidden_size) to the same shape."""
        *qkv_projections, o_proj, up_proj, down_proj, attention_norm, mlp_norm = map(
            self.get_submodule, self.paths.split()
        )
        attended = self.attend(qkv_projections, x, *attention_inputs)
        x = attention_norm(x + o_proj(_merge_heads(attended)))
        return mlp_norm(x + down_proj(self.activation(up_proj(x))))

    def attend(self, qkv_projections: list[nn.Module], x: mx.array, *_inputs: mx.array) -> mx.array:
        """Maps (rows, length, hidden_size) to (rows, heads, length, head_dim)."""
        q, k, v = (_split_heads(projection(x), self.num_heads) for projection in qkv_projections)
        scale = q.shape[3] ** -0.5
        return scaled_dot_product_attention(q, k, v, None, scale, None)


class Bert(ModuleTree):
    """An encoder with learned absolute positions. It runs on the flat list of tokens."""

    def __init__(self, spec: ModelSpec) -> None:
        config = spec.config
        hidden_size = spec.hidden_size
        eps = getattr(config, "layer_norm_eps", _BERT_LAYER_NORM_EPS)

        modules = {
            "embeddings.word_embeddings": nn.Embedding(config.vocab_size, hidden_size),
            "embeddings.position_embeddings": nn.Embedding(config.max_position_embeddings, hidden_size),
        }
        if hasattr(config, "type_vocab_size"):
            modules["embeddings.token_type_embeddings"] = nn.Embedding(config.type_vocab_size, hidden_size)
        modules["embeddings.LayerNorm"] = nn.LayerNorm(hidden_size, eps)
        modules[spec.family.layers] = [BertBlock(spec, eps) for _ in range(spec.num_hidden_layers)]
        super().__init__(modules)
        self.layers_path = spec.family.layers

    def __call__(self, tokens: mx.array, cache: list[FlatCache]) -> mx.array:
        """Maps (tokens, 1) to (tokens, 1, hidden_size)."""
        embeddings = self.embeddings
        positions = cache[0].offset[:, None]
        x = embeddings.word_embeddings(tokens) + embeddings.position_embeddings(positions)
        if TOKEN_TYPE_IDS in cache[0]:
            x = x + embeddings.token_type_embeddings(cache[0][TOKEN_TYPE_IDS][:, None])
        elif "token_type_embeddings" in embeddings:
            x = x + embeddings.token_type_embeddings.weight[0]
        x = embeddings.LayerNorm(x)
        for block in self.get_submodule(self.layers_path):
            x = block(x)
        return x


class MPNetBlock(BertBlock):
    """BERT's block with a learned bias on the scores, for each head and relative position."""

    def attend(self, qkv_projections: list[nn.Module], x: mx.array, *inputs: mx.array) -> mx.array:
        """`inputs` are that bias, (heads, length, length), and which tokens are real, (rows, length)."""
        position_bias, is_real = inputs
        q, k, v = (_split_heads(projection(x), self.num_heads).astype(mx.float32) for projection in qkv_projections)
        scores = (q * q.shape[3] ** -0.5) @ k.swapaxes(2, 3) + mx.stop_gradient(position_bias)
        scores = mx.where(is_real[:, None, None], scores, -mx.inf)
        return (mx.softmax(scores, axis=-1) @ v).astype(x.dtype)


class MPNet(ModuleTree):
    """MPNet, which has both absolute and relative positions, and runs on padded rows."""

    def __init__(self, spec: ModelSpec) -> None:
        config = spec.config
        hidden_size = spec.hidden_size
        eps = config.layer_norm_eps
        bias_shape = (config.relative_attention_num_buckets, config.num_attention_heads)
        super().__init__(
            {
                "embeddings.word_embeddings": nn.Embedding(config.vocab_size, hidden_size),
                "embeddings.position_embeddings": nn.Embedding(config.max_position_embeddings, hidden_size),
                "embeddings.LayerNorm": nn.LayerNorm(hidden_size, eps),
                "encoder.relative_attention_bias": nn.Embedding(*bias_shape),
                "encoder.layer": [MPNetBlock(spec, eps) for _ in range(spec.num_hidden_layers)],
            }
        )
        self.first_position = spec.first_position

    def __call__(self, tokens: mx.array, is_real: mx.array) -> mx.array:
        """Maps `tokens` and `is_real`, both (rows, length), to (rows, length, hidden_size)."""
        embeddings = self.embeddings
        length = tokens.shape[1]
        positions = mx.arange(length) + self.first_position
        x = embeddings.LayerNorm(embeddings.word_embeddings(tokens) + embeddings.position_embeddings(positions))
        position_bias = self.encoder.relative_attention_bias(mx.array(_mpnet_buckets(length))).transpose(2, 0, 1)
        for block in self.encoder.layer:
            x = block(x, position_bias, is_real)
        return x


def _mpnet_buckets(length: int) -> np.ndarray:
    """Returns (queries, keys). Keys after the query take the upper half, and long distances lie on a log scale."""
    offset = np.arange(length) - np.arange(length)[:, None]
    distance = np.abs(offset)
    half = _MPNET_BUCKETS // 2
    max_exact = half // 2
    # With log2, a distance that is a power of two lies exactly on its bucket's boundary.
    log_share = np.log2(np.maximum(distance, max_exact) / max_exact) / math.log2(_MPNET_MAX_DISTANCE / max_exact)
    log_bucket = np.minimum(max_exact + (log_share * (half - max_exact)).astype(np.int32), half - 1)
    return (np.where(distance < max_exact, distance, log_bucket) + half * (offset > 0)).astype(np.int32)


class DebertaBlock(BertBlock):
    """BERT's block with disentangled attention."""

    def attend(self, qkv_projections: list[nn.Module], x: mx.array, *inputs: mx.array) -> mx.array:
        """Adds to each score a content-to-position term and a position-to-content term.

        `inputs` are the relative positions' embeddings, (2 * position_buckets, hidden_size), each pair of tokens'
        bucket, (length, length), and which tokens are real, (rows, length).
        """
        relative_embeddings, buckets, is_real = inputs
        buckets = mx.stop_gradient(buckets)
        q, k, v = (_split_heads(projection(x), self.num_heads).astype(mx.float32) for projection in qkv_projections)
        q_proj, k_proj, _ = qkv_projections
        position_q = _split_heads(q_proj(relative_embeddings[None]), self.num_heads)
        position_k = _split_heads(k_proj(relative_embeddings[None]), self.num_heads)
        scale = (3 * q.shape[3]) ** -0.5  # A score is the sum of three terms.

        query_by_bucket = (q * scale) @ position_k.swapaxes(2, 3)
        content_to_position = mx.take_along_axis(query_by_bucket, buckets[None, None], axis=3)
        key_by_bucket = (k * scale) @ position_q.swapaxes(2, 3)
        position_to_content = mx.take_along_axis(key_by_bucket, buckets.T[None, None], axis=3)

        scores = (q * scale) @ k.swapaxes(2, 3) + content_to_position + position_to_content.swapaxes(2, 3)
        scores = mx.where(is_real[:, None, None], scores, -mx.inf)
        return (mx.softmax(scores, axis=-1) @ v).astype(x.dtype)


class Deberta(ModuleTree):
    """DeBERTa-v3, which runs on padded rows."""

    def __init__(self, spec: ModelSpec) -> None:
        _require_deberta_v3(spec)
        config = spec.config
        hidden_size = spec.hidden_size
        eps = config.layer_norm_eps
        super().__init__(
            {
                "embeddings.word_embeddings": nn.Embedding(config.vocab_size, hidden_size),
                "embeddings.LayerNorm": nn.LayerNorm(hidden_size, eps),
                "encoder.rel_embeddings": nn.Embedding(2 * config.position_buckets, hidden_size),
                "encoder.LayerNorm": nn.LayerNorm(hidden_size, eps),
                "encoder.layer": [DebertaBlock(spec, eps) for _ in range(spec.num_hidden_layers)],
            }
        )
        self.position_buckets = config.position_buckets
        self.max_distance = config.max_relative_positions
        if self.max_distance <= 0:
            self.max_distance = spec.max_position_embeddings

    def __call__(self, tokens: mx.array, is_real: mx.array) -> mx.array:
        """Maps `tokens` and `is_real`, both (rows, length), to (rows, length, hidden_size)."""
        x = self.embeddings.LayerNorm(self.embeddings.word_embeddings(tokens))
        relative_embeddings = self.encoder.LayerNorm(self.encoder.rel_embeddings.weight)
        buckets = mx.array(self._relative_buckets(tokens.shape[1]))
        for block in self.encoder.layer:
            x = block(x, relative_embeddings, buckets, is_real)
        return x

    def _relative_buckets(self, length: int) -> np.ndarray:
        """Returns (queries, keys). Each short distance has a bucket, and long ones share theirs on a log scale."""
        offset = np.arange(length)[:, None] - np.arange(length)
        distance = np.abs(offset)
        max_exact = self.position_buckets // 2

        # In float32, as in transformers, since rounding decides which side of a boundary a distance falls on.
        ratio = np.maximum(distance, max_exact).astype(np.float32) / np.float32(max_exact)
        max_log_ratio = np.float32(math.log((self.max_distance - 1) / max_exact))
        log_bucket = np.ceil(np.log(ratio) / max_log_ratio * np.float32(max_exact - 1)) + max_exact

        buckets = np.where(distance <= max_exact, offset, log_bucket * np.sign(offset))
        return np.clip(buckets + self.position_buckets, 0, 2 * self.position_buckets - 1).astype(np.int32)


class ModernBertBlock(ModuleTree):
    """A pre-norm block with RoPE and a gated MLP."""

    def __init__(self, spec: ModelSpec, index: int) -> None:
        config = spec.config
        hidden_size = spec.hidden_size
        super().__init__(
            {
                "attn.Wqkv": nn.Linear(hidden_size, 3 * hidden_size),
                "attn.Wo": nn.Linear(hidden_size, hidden_size),
                "mlp.Wi": nn.Linear(hidden_size, 2 * config.intermediate_size),
                "mlp.Wo": nn.Linear(config.intermediate_size, hidden_size),
                "attn_norm": _modernbert_norm(spec),
                "mlp_norm": _modernbert_norm(spec),
            }
        )
        if index == 0:  # The embeddings have just been normalized.
            self.attn_norm = nn.Identity()
        self.num_heads = config.num_attention_heads
        self.activation = activation_of(spec)
        self.rope = nn.RoPE(hidden_size // self.num_heads)

    def __call__(self, x: mx.array, positions: mx.array) -> mx.array:
        """Maps `x`, (tokens, 1, hidden_size), at `positions`, (tokens,), to the same shape."""
        qkv = _split_heads(self.attn.Wqkv(self.attn_norm(x)), 3 * self.num_heads)
        q, k, v = mx.split(qkv, 3, axis=1)
        q = self.rope(q, positions)
        k = self.rope(k, positions)
        scale = q.shape[3] ** -0.5
        attended = scaled_dot_product_attention(q, k, v, None, scale, None)
        x = x + self.attn.Wo(_merge_heads(attended))

        activated, gate = mx.split(self.mlp.Wi(self.mlp_norm(x)), 2, axis=-1)
        return x + self.mlp.Wo(self.activation(activated) * gate)


class ModernBert(ModuleTree):
    """ModernBERT, which runs on the flat list of tokens."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(
            {
                "embeddings.norm": _modernbert_norm(spec),
                "final_norm": _modernbert_norm(spec),
                "embeddings.tok_embeddings": nn.Embedding(spec.config.vocab_size, spec.hidden_size),
                "layers": [ModernBertBlock(spec, index) for index in range(spec.num_hidden_layers)],
            }
        )

    def __call__(self, tokens: mx.array, cache: list[FlatCache]) -> mx.array:
        """Maps (tokens, 1) to (tokens, 1, hidden_size)."""
        x = self.embeddings.norm(self.embeddings.tok_embeddings(tokens))
        for block in self.layers:
            x = block(x, cache[0].offset)
        return self.final_norm(x)


def _modernbert_norm(spec: ModelSpec) -> nn.LayerNorm:
    config = spec.config
    return nn.LayerNorm(spec.hidden_size, config.norm_eps, bias=config.norm_bias)


def _require_deberta_v3(spec: ModelSpec) -> None:
    config = spec.config
    required = {"relative_attention": True, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
    differing = [key for key, value in required.items() if getattr(config, key, None) != value]
    if set(config.pos_att_type or ()) != {"c2p", "p2c"}:
        differing.append("pos_att_type")
    if not differing and getattr(config, "position_buckets", -1) < 1:
        differing.append("position_buckets")
    if differing:
        raise MacftError(f"On MLX, macft runs DeBERTa-v3, whose {listing(differing)} differs.")


def _split_heads(x: mx.array, num_heads: int) -> mx.array:
    """Maps (rows, length, heads * head_dim) to (rows, heads, length, head_dim)."""
    return mx.unflatten(x, 2, (num_heads, -1)).swapaxes(1, 2)


def _merge_heads(x: mx.array) -> mx.array:
    """Maps (rows, heads, length, head_dim) to (rows, length, heads * head_dim)."""
    return x.swapaxes(1, 2).flatten(2)

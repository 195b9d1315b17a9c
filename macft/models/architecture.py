"""A model's shape: its config as transformers reads it, and the names and shapes of its weights."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from macft.errors import MacftError, listing
from macft.files import read_json
from macft.models.auto_classes import model_class_name
from macft.models.blocks import Block, WeightSizes, weight_sizes
from macft.models.configs import in_both_spellings, read_config, setting
from macft.models.families import config_shapes
from macft.models.families.checked import CHECKED, CHECKED_FAMILIES
from macft.models.families.family import Family, renamed
from macft.models.families.verified import FAMILIES, head_dim
from macft.models.hub import ModelFiles
from macft.models.library_warnings import relayed_warnings
from macft.models.rope import Rope, make_rope
from macft.models.weights.headers import WeightHeaders, blocks_prefix, read_checkpoint
from macft.models.weights.mlx_layout import MlxLayout
from macft.models.weights.packed_formats import stated_bits
from macft.models.weights.tensor_files import StoredTensor
from macft.notices import notice

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu", "tanh": "tanh"}
ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
_CONTEXT_OF_A_RECURRENT_MODEL = 1 << 17
_TOKEN_TABLE = re.compile(r"\.(embed_tokens|embeddings|wte|embed_in|word_embeddings|tok_embeddings)\.weight$")


@dataclass(frozen=True)
class Architecture:
    family: Family
    whole_config: Any
    """transformers' config object, with any vision or audio parts."""
    stored: dict[str, Any]
    """config.json as it is on disk."""
    tied: bool
    headers: Callable[[], dict[str, StoredTensor] | None] = field(default=lambda: None, repr=False)
    """None where only the config is at hand."""
    has_dense_head: bool = False
    """Whatever the checkpoint has, since an adapter changes it."""

    @property
    def model_type(self) -> str:
        return str(self.stored["model_type"])

    @cached_property
    def config(self) -> Any:
        """The text model's."""
        return self.whole_config.get_text_config()

    @property
    def support(self) -> str:
        return "verified" if self.family.verified else "checked"

    @cached_property
    def vocab_size(self) -> int:
        return int(self.config.vocab_size)

    @cached_property
    def hidden_size(self) -> int:
        return int(self.config.hidden_size)

    @cached_property
    def num_layers(self) -> int:
        return int(self.config.num_hidden_layers)

    @cached_property
    def first_position(self) -> int:
        return self.config.pad_token_id + 1 if self.family.offset_positions else 0

    @cached_property
    def context(self) -> int:
        length = setting(self.config, "max_position_embeddings", "model_max_length")
        return int(length or _CONTEXT_OF_A_RECURRENT_MODEL) - self.first_position

    @cached_property
    def activation(self) -> str:
        name = setting(self.config, "hidden_activation", "hidden_act", "activation", "activation_function")
        return ACTIVATIONS.get(name, name)

    @cached_property
    def attention_cap(self) -> float | None:
        is_read = "attn_logit_softcapping" not in self.family.mlx_handled
        return setting(self.config, "attn_logit_softcapping") if is_read else None

    @cached_property
    def logit_cap(self) -> float | None:
        return setting(self.config, "final_logit_softcapping")

    @cached_property
    def logit_scale(self) -> float:
        return self.family.logit_scale(self.config)

    @cached_property
    def experts_per_token(self) -> int:
        names = ("num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_k", "moe_topk")
        return int(setting(self.config, *names, default=0))

    @cached_property
    def streams(self) -> int:
        """The copies of the hidden states that go from block to block."""
        return int(setting(self.config, "altup_num_inputs", default=1))

    @cached_property
    def per_layer_width(self) -> int:
        """Of the further input that Gemma gives each block."""
        return int(setting(self.config, "hidden_size_per_layer_input", default=0))

    @cached_property
    def pooling(self) -> str:
        """Where a classifier reads: at the `first` or `last` token, or their `mean`."""
        if not self.family.is_encoder:
            return "last"
        return "mean" if setting(self.config, "classifier_pooling") == "mean" else "first"

    @cached_property
    def root(self) -> str:
        """The text model, without its head."""
        if self.config is not self.whole_config:
            return self.family.root or "model.language_model"
        return self.family.root or ("model" if self.family.verified else self._blocks_prefix.rpartition(".")[0])

    def block_prefix(self, index: int) -> str:
        layers = self.family.layers if self.family.verified else self._blocks_prefix.rpartition(".")[2]
        return f"{self.root}.{layers}.{index}"

    @cached_property
    def checkpoint(self) -> WeightHeaders | None:
        return read_checkpoint(self._headers, self.stored, self.family, self.mlx_layout) if self._headers else None

    @cached_property
    def mlx_layout(self) -> MlxLayout:
        return MlxLayout(self.family, self.root, self.config, self.config is not self.whole_config)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        if not self.checkpoint and not self.family.verified:
            notice(f"With only a config of the type {self.model_type}, the sizes of its layers are estimated.")
        by_block: dict[str, dict[str, Any]] = {self.block_prefix(index): {} for index in range(self.num_layers)}
        for name, weight in self.checkpoint.weights.items() if self.checkpoint else ():
            if (found := re.match(r"(.*?\.\d+)\.(.*)", name)) and found[1] in by_block:
                by_block[found[1]][found[2]] = weight
        return tuple(self._block(index, *item) for index, item in enumerate(by_block.items()))

    @cached_property
    def embedding(self) -> str:
        names = self.checkpoint.weights if self.checkpoint else ()
        found = (name for name in names if name.startswith(f"{self.root}.") and _TOKEN_TABLE.search(name))
        return next(found, f"{self.root}.embed_tokens.weight").removesuffix(".weight")

    @cached_property
    def lm_head(self) -> str:
        is_neox = self.checkpoint and "embed_out.weight" in self.checkpoint.weights
        return self.embedding if self.tied else "embed_out" if is_neox else "lm_head"

    @cached_property
    def parameters(self) -> int:
        tables = 1 if self.tied or self.family.is_encoder else 2
        return sum(block.parameters for block in self.blocks) + tables * self.vocab_size * self.hidden_size

    @cached_property
    def active_parameters(self) -> int:
        """Those that one token is multiplied by."""
        stacks = [shape for block in self.blocks for shape in block.experts.values()]
        return self.parameters - sum((shape[0] - self.experts_per_token) * math.prod(shape[1:]) for shape in stacks)

    @cached_property
    def weight_sizes(self) -> WeightSizes:
        stored = self.checkpoint.weights if self.checkpoint else {}
        elsewhere = self.block_prefix(0).removesuffix("0"), self.embedding
        outside = [
            w for name, w in stored.items() if name.startswith(f"{self.root}.") and not name.startswith(elsewhere)
        ]
        head = stored.get(f"{self.lm_head}.weight")
        head_bytes = head.packed_bytes if head else None
        if not stored and self.stored.get("quantization"):
            head_bytes = int(self.vocab_size * self.hidden_size * ((self.stored_bits or 0) + 0.5) / 8)
        return weight_sizes(self.blocks, outside, None if self.has_dense_head else head_bytes)

    @cached_property
    def least_window(self) -> int:
        return min([self.context, *(b.attention.window for b in self.blocks if b.attention and b.attention.window)])

    @cached_property
    def is_dense_attention(self) -> bool:
        """Whether every block is attention and an MLP on the flat list, so that few shapes occur."""
        return self.family.flat and not any(block.experts or block.mixes_rows for block in self.blocks)

    def rope_parameters(self, index: int) -> dict[str, Any]:
        parameters = setting(self.config, "rope_parameters", default={})
        return dict(parameters.get(config_shapes.layer_kind(self.config, index)) or parameters)

    def rope(self, index: int) -> Rope | None:
        parameters, attention = self.rope_parameters(index), config_shapes.attention_of(self.config, index)
        if not parameters or not attention:
            return None
        if self.family.rotates_whole_heads:
            parameters = parameters | {"partial_rotary_factor": 1.0}
        return make_rope(parameters, setting(self.config, "qk_rope_head_dim", default=attention.head_dim), self.context)

    @cached_property
    def long_after(self) -> int | None:
        """The length past which longrope turns every position of a sequence by other frequencies."""
        is_longrope = setting(self.config, "rope_parameters", default={}).get("rope_type") == "longrope"
        return rope.long_after if is_longrope and (rope := self.rope(0)) else None

    @cached_property
    def stored_dtype(self) -> str:
        places = (self.stored, self.stored.get("text_config") or {})
        return next(
            (str(place[key]) for place in places for key in ("dtype", "torch_dtype") if place.get(key)), "float32"
        )

    @cached_property
    def stored_bits(self) -> int | None:
        """Some checkpoints say it only in their tensors."""
        weights = self.checkpoint.weights.values() if self.checkpoint else ()
        return stated_bits(self.stored) or min((weight.bits for weight in weights if weight.bits), default=None)

    @property
    def stored_labels(self) -> list[str] | None:
        """The labels of the classifier head that the checkpoint comes with, if it has one."""
        if not any(name.endswith("ForSequenceClassification") for name in self.stored.get("architectures") or []):
            return None
        return [str(self.whole_config.id2label[index]) for index in range(len(self.whole_config.id2label))]

    def is_unused(self, name: str, layer: int = -1) -> bool:
        return bool((pattern := self.family.unused(self.config, layer)) and re.search(pattern, name))

    @cached_property
    def _headers(self) -> dict[str, StoredTensor] | None:
        return self.headers()

    @cached_property
    def _blocks_prefix(self) -> str:
        names = [renamed(name, self.family.published, backward=True) for name in self._headers or ()]
        return blocks_prefix(names) if names else "model.layers"

    def _block(self, index: int, prefix: str, weights: dict[str, Any]) -> Block:
        if not self.checkpoint:
            only_experts = (self.stored.get("quantization_config") or {}).get("quant_method") == "mxfp4"
            weights = config_shapes.block_weights(self.config, self.family, index, self.stored_bits, only_experts)
        elif not weights:
            raise MacftError(f"The model lacks the tensors of {prefix}, which its config says it has.")
        used = {name: weights[name] for name in sorted(weights) if not self.is_unused(name, index)}
        state = config_shapes.recurrence_of(self.config) if any("conv" in name for name in used) else None
        return Block(prefix, used, config_shapes.attention_of(self.config, index), state)


def read_architecture(folder: Path, files: ModelFiles | None = None) -> Architecture:
    if not (folder / "config.json").is_file():
        is_adapter = (folder / "adapter_config.json").is_file() or (folder / "run.json").is_file()
        hint = " To train on from an adapter, name its base as model, and it as lora.init." if is_adapter else ""
        raise MacftError(f"{folder} has no config.json, so it is not a model.{hint}")
    stored, source = read_json(folder / "config.json"), files or ModelFiles(str(folder), folder, on_hub=False)

    def headers() -> dict[str, StoredTensor] | None:
        must_ask = source.on_hub and stored["model_type"] not in FAMILIES
        return source.headers() if must_ask or source.has_weights() else None

    with relayed_warnings(str(folder / "config.json")):
        return architecture_from(stored, str(folder / "config.json"), headers)


def architecture_from(
    stored: dict[str, Any], origin: str = "This", headers: Callable[[], dict[str, StoredTensor] | None] = lambda: None
) -> Architecture:
    family = _family(str(stored.get("model_type")))
    stated_bits(stored)
    config = read_config(stored, origin)
    text = config.get_text_config()
    if family.verified and text.model_type not in FAMILIES and not text.model_type.endswith("_text"):
        raise MacftError(f"A {config.model_type} model around a {text.model_type} one is not supported.")
    for key in ("vocab_size", "hidden_size", "num_hidden_layers"):
        if not isinstance(getattr(text, key, None), int):
            raise MacftError(f"The model family {config.model_type} is not supported: its config has no {key}.")
    for switch in family.unsupported:
        if getattr(text, switch, None):
            raise MacftError(f"Models with {switch} are not supported.")
    if not getattr(text, "is_causal", True):
        raise MacftError("Decoders that attend in both directions are not supported.")
    if (
        family.is_encoder
        and stored.get("position_embedding_type", "absolute") != "absolute"
        and setting(text, "is_decoder") is not None
    ):
        raise MacftError(f"position_embedding_type {stored['position_embedding_type']} is not supported.")
    architecture = Architecture(family, config, stored, bool(getattr(config, "tie_word_embeddings", False)), headers)
    if not family.verified and setting(text, "rope_parameters", default={}).get("rope_type") == "longrope":
        raise MacftError(f"The rope type longrope is not supported for {config.model_type}.")
    return architecture


def config_in_both_spellings(architecture: Architecture) -> dict[str, Any]:
    return in_both_spellings(architecture.whole_config, architecture.family, architecture.tied)


def config_for_mlx(architecture: Architecture) -> dict[str, Any]:
    config, wrapper = config_in_both_spellings(architecture), architecture.family.mlx_type
    if not architecture.family.verified:  # These keys are not known to be harmless to transformers.
        config |= architecture.family.mlx_config(config)
    if not architecture.family.verified and "num_attention_heads" in config and "hidden_size" in config:
        config = {"rope_scaling": None} | config | head_dim(config)  # Many of its models have no default for these.
    if wrapper and "text_config" not in config:  # mlx-lm knows this text model only as part of another.
        return {"model_type": wrapper, "text_config": config, "tie_word_embeddings": architecture.tied}
    return config


def _family(model_type: str) -> Family:
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    if not model_class_name(model_type, "CAUSAL_LM"):
        encoders = listing(name for name, family in FAMILIES.items() if family.is_encoder)
        raise MacftError(
            f"The model family {model_type} is not supported. macft takes the causal language models that this "
            f"version of transformers has, and the encoders {encoders}."
        )
    family = CHECKED_FAMILIES.get(model_type, CHECKED)
    if family.refusal:
        raise MacftError(f"The model family {model_type} is not supported: {family.refusal}.")
    return family

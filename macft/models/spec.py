"""`ModelSpec`: a model's config as transformers reads it, and the names and shapes of its weights."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from macft.errors import MacftError
from macft.files import read_json
from macft.json_types import JsonObject
from macft.models.blocks import Block, WeightSizes, weight_sizes
from macft.models.configs import read_config, setting
from macft.models.families import config_shapes
from macft.models.families.family import Family, renamed
from macft.models.families.registry import family_of, is_verified, refuse_unsupported_config
from macft.models.hub import ModelFiles
from macft.models.library_warnings import relayed_warnings
from macft.models.outputs import ModelOutput
from macft.models.rope import Rope, make_rope
from macft.models.vision.facts import Vision, vision_of
from macft.models.vision.shapes import TowerShapes, tower_shapes
from macft.models.weights.headers import WeightHeaders, blocks_prefix, read_headers
from macft.models.weights.mlx_layout import MlxLayout
from macft.models.weights.packed_formats import StoredWeight, have_equal_values, stated_bits
from macft.models.weights.quantization import estimated_packed_bytes
from macft.models.weights.tensor_files import TensorSource
from macft.notices import notice

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "relu": "relu",
    "tanh": "tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
"""macft's name for each activation function, by the name that a config gives it."""

LM_HEAD = "lm_head"
# A recurrent model has no limit on its length, and its config states none. Any large number serves.
_MAX_POSITIONS_OF_A_RECURRENT_MODEL = 1 << 17
_EMBEDDING_WEIGHT = re.compile(r"\.(embed_tokens|embeddings|wte|embed_in|word_embeddings|tok_embeddings)\.weight$")
_NAME_IN_A_BLOCK = re.compile(r"(?P<block>.*?\.\d+)\.(?P<name>.*)")

ListTensors = Callable[[], Mapping[str, TensorSource] | None]


def _no_tensors() -> None:
    return None


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """The shapes of one model. A `BaseModel`, its `Weights` and all that runs on them share one such object.

    Each fact is worked out when it is first asked for, and then never changes. So a command that needs only the
    config reads no weights.

    Shapes come from the headers of the checkpoint's files. Until those are downloaded there is only an estimate
    (`is_estimate`), which is enough for a plan. `BaseModel` replaces it once, when it fetches the weights.
    """

    family: Family
    full_config: PreTrainedConfig
    """transformers' config of the entire model, with any vision or audio parts."""
    config_json: JsonObject
    """config.json as it is on disk."""
    config_ties_embeddings: bool
    """Whether the config asks for the head to be tied to the embedding. The weights may overrule it."""
    list_tensors: ListTensors = field(default=_no_tensors, repr=False)
    """Lists the checkpoint's tensors, or returns None if only the config is at hand. It is called once at most."""
    has_dense_head: bool = False
    """Whether the head is read unquantized, as it is once an adapter has changed the embedding or the head."""
    before_changes: ModelSpec | None = field(default=None, repr=False)
    """If an adapter has changed the embedding or the head, the spec of the checkpoint that it changed."""
    replaced_weights: Mapping[str, StoredWeight] = field(default_factory=dict, repr=False)
    """Weights that stand in for the checkpoint's, as an export's do while their scales are tuned."""

    def with_tensors(self, tensors: Mapping[str, TensorSource]) -> ModelSpec:
        """Returns the spec of the same model as another checkpoint holds it, such as an export."""
        return replace(
            self,
            config_ties_embeddings=self.tie_word_embeddings,
            list_tensors=lambda: tensors,
            before_changes=None,
        )

    # What the config says.

    @property
    def model_type(self) -> str:
        return str(self.config_json["model_type"])

    @cached_property
    def config(self) -> PreTrainedConfig:
        """transformers' config of the text model."""
        return self.full_config.get_text_config()

    @property
    def is_multimodal(self) -> bool:
        """Whether the text model is one part of a larger model."""
        return self.config is not self.full_config

    @cached_property
    def vision(self) -> Vision | None:
        """How the model takes images, or None if macft cannot give it any."""
        # mlx-lm's conversions drop this key with the tower, and transformers then makes up a default one.
        if "vision_config" not in self.config_json:
            return None
        return vision_of(self.full_config)

    @cached_property
    def tower_shapes(self) -> TowerShapes:
        """The shapes of the vision tower and its projector, for a model that has `vision`."""
        assert self.vision
        return tower_shapes(self.vision, self.hidden_size)

    @property
    def support(self) -> str:
        """`verified` if macft's tests cover the family, or `checked` if it is only checked as it loads."""
        return "verified" if self.family.verified else "checked"

    @cached_property
    def vocab_size(self) -> int:
        return int(self.config.vocab_size)

    @cached_property
    def hidden_size(self) -> int:
        return int(self.config.hidden_size)

    @cached_property
    def num_hidden_layers(self) -> int:
        return int(self.config.num_hidden_layers)

    @cached_property
    def first_position(self) -> int:
        """The position id of a sequence's first token."""
        if self.family.offset_positions:
            return int(self.config.pad_token_id) + 1
        return 0

    @cached_property
    def max_position_embeddings(self) -> int:
        """The most tokens in one sequence. Unlike the config's number, it leaves out positions that no token gets."""
        positions = setting(self.config, "max_position_embeddings", "model_max_length")
        return int(positions or _MAX_POSITIONS_OF_A_RECURRENT_MODEL) - self.first_position

    @cached_property
    def activation(self) -> str:
        """The MLP's activation function, by its name in `ACTIVATIONS` if it has one there."""
        name = setting(self.config, "hidden_activation", "hidden_act", "activation", "activation_function")
        return ACTIVATIONS.get(name, name)

    @cached_property
    def attention_cap(self) -> float | None:
        """The soft cap on attention scores, if the model applies one."""
        if "attn_logit_softcapping" in self.family.mlx.handled_keys:
            return None  # Gemma 3's config has the key, and neither library reads it.
        return setting(self.config, "attn_logit_softcapping")

    @cached_property
    def logit_cap(self) -> float | None:
        """The soft cap on the logits, if the model applies one."""
        return setting(self.config, "final_logit_softcapping")

    @cached_property
    def logit_scale(self) -> float:
        """The factor by which the head's outputs are multiplied."""
        return self.family.logit_scale(self.config)

    @cached_property
    def experts_per_token(self) -> int:
        """The number of experts that a router chooses for each token, or 0 in a dense model."""
        keys = ("num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_k", "moe_topk")
        return int(setting(self.config, *keys, default=0))

    @cached_property
    def num_residual_streams(self) -> int:
        """The number of copies of the hidden states that go from block to block. Gemma 3n has several."""
        return int(setting(self.config, "altup_num_inputs", default=1))

    @cached_property
    def hidden_size_per_layer_input(self) -> int:
        """The width of the per-layer embedding that some Gemma models give each block, or 0."""
        return int(setting(self.config, "hidden_size_per_layer_input", default=0))

    @cached_property
    def pooling(self) -> str:
        """Where a classifier reads the hidden states: at the `first` token, at the `last`, or their `mean`."""
        if not self.family.is_encoder:
            return "last"
        if setting(self.config, "classifier_pooling") == "mean":
            return "mean"
        return "first"

    @cached_property
    def stored_dtype(self) -> str:
        """The name of the float type that the config says the weights have."""
        text_config = self.config_json.get("text_config") or {}
        for section in (self.config_json, text_config):
            dtype = section.get("dtype") or section.get("torch_dtype")
            if dtype:
                return str(dtype)
        return "float32"

    @property
    def stored_head_output(self) -> ModelOutput | None:
        """What the classifier head that the checkpoint comes with gives, if it has one."""
        for name in self.config_json.get("architectures") or []:
            if name.endswith("ForSequenceClassification"):
                return ModelOutput.SEQUENCE_LOGITS
            if name.endswith("ForTokenClassification"):
                return ModelOutput.TOKEN_LOGITS
        return None

    @property
    def stored_labels(self) -> list[str] | None:
        """The labels of the classifier head that the checkpoint comes with, if it has one."""
        if self.stored_head_output is None:
            return None
        id2label = self.full_config.id2label
        return [str(id2label[index]) for index in range(len(id2label))]

    def rope_parameters(self, index: int) -> JsonObject:
        """Returns the rotary embedding's settings for one block. They may differ with the block's kind."""
        parameters = setting(self.config, "rope_parameters", default={})
        kind = config_shapes.layer_kind(self.config, index)
        return dict(parameters.get(kind) or parameters)

    def rope(self, index: int) -> Rope | None:
        """Returns one block's rotary embedding, or None if it has none."""
        parameters = self.rope_parameters(index)
        attention = config_shapes.attention_of(self.config, index)
        if not parameters or not attention:
            return None
        if self.family.ignores_partial_rotary_factor:
            parameters["partial_rotary_factor"] = 1.0
        head_dim = setting(self.config, "qk_rope_head_dim", default=attention.head_dim)
        return make_rope(parameters, head_dim, self.max_position_embeddings)

    @cached_property
    def longrope_threshold(self) -> int | None:
        """The length past which longrope rotates every position of a sequence by its long frequencies."""
        parameters = setting(self.config, "rope_parameters", default={})
        if parameters.get("rope_type") != "longrope":
            return None
        rope = self.rope(0)
        return rope.longrope_threshold if rope else None

    def is_unused(self, name: str, layer: int = -1) -> bool:
        """Tells whether the model never reads this tensor. `layer` is -1 for one outside the blocks."""
        return self.family.is_unused(self.config, name, layer)

    # The checkpoint.

    @cached_property
    def tensors(self) -> Mapping[str, TensorSource] | None:
        """The checkpoint's tensors under their stored names, or None if only the config is at hand."""
        if self.before_changes:
            return self.before_changes.tensors
        return self.list_tensors()

    @cached_property
    def is_estimate(self) -> bool:
        """Whether the weights' values cannot be read, because they are on the Hub or there are none."""
        if self.tensors is None:
            return True
        return any(tensor.is_on_hub for tensor in self.tensors.values())

    @cached_property
    def headers(self) -> WeightHeaders | None:
        """The checkpoint's weights under transformers' names, or None if only the config is at hand."""
        if not self.tensors:
            return None
        headers = read_headers(self.tensors, self.config_json, self.family, self.mlx_layout)
        return replace(headers, weights={**headers.weights, **self.replaced_weights})

    @cached_property
    def tie_word_embeddings(self) -> bool:
        """Whether the head is the embedding's matrix.

        As in transformers, a stored head that differs from the embedding is used, whatever the config says. So where
        a tied config comes with a stored head, this reads both matrices, and a plan should not ask for it.
        """
        if not self.config_ties_embeddings:
            return False
        if self.before_changes:
            return self.before_changes.tie_word_embeddings
        if self.family.is_encoder or self.is_estimate:
            return True
        head = self._weights.get(f"{LM_HEAD}.weight")
        embedding = self._weights.get(f"{self.embed_tokens}.weight")
        if head is None or embedding is None:
            return True
        return have_equal_values(head, embedding)

    @property
    def has_untied_head_despite_config(self) -> bool:
        """Whether the checkpoint stores a head that differs from its embedding, although the config ties the two."""
        return self.config_ties_embeddings and not self.tie_word_embeddings

    @cached_property
    def stored_bits(self) -> int | None:
        """The bits at which the checkpoint is quantized, if it is. Some checkpoints show it only in their tensors."""
        bits_of_tensors = [weight.bits for weight in self._weights.values() if weight.bits]
        return stated_bits(self.config_json) or min(bits_of_tensors, default=None)

    @property
    def _weights(self) -> Mapping[str, StoredWeight]:
        return self.headers.weights if self.headers else {}

    # The names of modules, as transformers has them in memory.

    @cached_property
    def root(self) -> str:
        """The name of the text model without its head, such as `model`."""
        if self.family.root:
            return self.family.root
        if self.is_multimodal:
            return "model.language_model"
        if self.family.verified:
            return "model"
        return self._stored_blocks_prefix.rpartition(".")[0]

    @cached_property
    def layers_prefix(self) -> str:
        """The start that all blocks' names have in common, such as `model.layers.`."""
        if self.family.verified:
            return f"{self.root}.{self.family.layers}."
        layers = self._stored_blocks_prefix.rpartition(".")[2]
        return f"{self.root}.{layers}."

    def block_prefix(self, index: int) -> str:
        """Returns the name of one block, such as `model.layers.0`."""
        return f"{self.layers_prefix}{index}"

    @cached_property
    def embed_tokens(self) -> str:
        """The name of the token embedding."""
        for name in self._weights:
            if name.startswith(f"{self.root}.") and _EMBEDDING_WEIGHT.search(name):
                return name.removesuffix(".weight")
        return f"{self.root}.embed_tokens"

    @cached_property
    def lm_head(self) -> str:
        """The name of the module whose matrix gives the logits. In a tied model, that is the embedding."""
        return self.embed_tokens if self.tie_word_embeddings else self._untied_head

    @cached_property
    def mlx_layout(self) -> MlxLayout:
        """The translation between these names and mlx-lm's."""
        return MlxLayout(self.family, self.root, self.config, self.is_multimodal, self.vision)

    @property
    def _untied_head(self) -> str:
        is_gpt_neox = "embed_out.weight" in self._weights
        return "embed_out" if is_gpt_neox else LM_HEAD

    @cached_property
    def _stored_blocks_prefix(self) -> str:
        """The name of the list of blocks as the tensors show it, for a family that does not state it."""
        if not self.tensors:
            return "model.layers"
        names = [renamed(name, self.family.checkpoint_names, backward=True) for name in self.tensors]
        return blocks_prefix(names)

    # The blocks, and the sizes that follow from them.

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """The shape of each transformer block."""
        layers = range(self.num_hidden_layers)
        if self.headers:
            weights_by_layer = self._stored_block_weights()
        else:
            if not self.family.verified:
                notice(f"With only a config of the type {self.model_type}, the sizes of its layers are estimated.")
            weights_by_layer = [self._estimated_block_weights(index) for index in layers]
        return tuple(self._block(index, weights_by_layer[index]) for index in layers)

    @cached_property
    def parameters(self) -> int:
        """The number of parameters in the blocks' matrices, the embedding and the head.

        It takes the config's word on tying. `quantize: auto` goes by this number, and must choose alike before and
        after the weights are downloaded.
        """
        embedding = self.vocab_size * self.hidden_size
        in_blocks = sum(block.parameters for block in self.blocks)
        if self.config_ties_embeddings or self.family.is_encoder:
            return in_blocks + embedding
        return in_blocks + 2 * embedding

    @cached_property
    def active_parameters(self) -> int:
        """The number of `parameters` without those of the experts that a token is not routed to."""
        idle = 0
        for block in self.blocks:
            for num_experts, *matrix_shape in block.experts.values():
                idle += (num_experts - self.experts_per_token) * math.prod(matrix_shape)
        return self.parameters - idle

    @cached_property
    def weight_sizes(self) -> WeightSizes:
        """The sizes that the planner needs, beside those of each block's matrices."""
        outside_blocks = [
            weight
            for name, weight in self._weights.items()
            if name.startswith(f"{self.root}.") and not name.startswith((self.layers_prefix, self.embed_tokens))
        ]
        return weight_sizes(self.blocks, outside_blocks, self._packed_head_bytes())

    @cached_property
    def smallest_window(self) -> int:
        """The shortest sliding window of any block, or `max_position_embeddings` if none is shorter."""
        smallest = self.max_position_embeddings
        for block in self.blocks:
            if block.attention and block.attention.window:
                smallest = min(smallest, block.attention.window)
        return smallest

    @cached_property
    def is_dense_attention(self) -> bool:
        """Whether every block is attention and an MLP on the flat list of tokens, so that few shapes occur."""
        return self.family.runs_on_distinct_tokens and not any(
            block.experts or block.has_convolution_or_recurrence for block in self.blocks
        )

    def _packed_head_bytes(self) -> int | None:
        if self.has_dense_head:
            return None
        if not self._weights and self.config_json.get("quantization"):
            return estimated_packed_bytes(self.vocab_size * self.hidden_size, self.stored_bits or 0)
        # A stored head is either the one in use or equal to it, so its size needs no comparison of values.
        head = self._weights.get(f"{self._untied_head}.weight")
        if head is None and self.config_ties_embeddings:
            head = self._weights.get(f"{self.embed_tokens}.weight")
        return head.packed_bytes if head else None

    def _stored_block_weights(self) -> list[dict[str, StoredWeight]]:
        by_block: dict[str, dict[str, StoredWeight]] = {}
        for index in range(self.num_hidden_layers):
            by_block[self.block_prefix(index)] = {}
        for name, weight in self._weights.items():
            match = _NAME_IN_A_BLOCK.match(name)
            if match and match["block"] in by_block:
                by_block[match["block"]][match["name"]] = weight
        for prefix, weights in by_block.items():
            if not weights:
                raise MacftError(f"The model lacks the tensors of {prefix}, which its config says it has.")
        return list(by_block.values())

    def _estimated_block_weights(self, index: int) -> dict[str, StoredWeight]:
        quantization = self.config_json.get("quantization_config") or {}
        is_mxfp4 = quantization.get("quant_method") == "mxfp4"
        return config_shapes.block_weights(self.config, self.family, index, self.stored_bits, is_mxfp4)

    def _block(self, index: int, weights: dict[str, StoredWeight]) -> Block:
        used = {name: weights[name] for name in sorted(weights) if not self.is_unused(name, index)}
        recurrence = None
        if any("conv" in name for name in used):
            recurrence = config_shapes.recurrence_of(self.config)
        return Block(self.block_prefix(index), used, config_shapes.attention_of(self.config, index), recurrence)


def read_spec(folder: Path, files: ModelFiles | None = None) -> ModelSpec:
    """Reads the spec of the model whose config.json is in `folder`. `files` says where a Hub model's weights are."""
    path = folder / "config.json"
    if not path.is_file():
        message = f"{folder} has no config.json, so it is not a model."
        if (folder / "adapter_config.json").is_file() or (folder / "run.json").is_file():
            message += " To train on from an adapter, name its base as model, and it as lora.init."
        raise MacftError(message)
    config_json = read_json(path)
    files = files or ModelFiles(str(folder), folder, on_hub=False)
    list_tensors = partial(_list_tensors, files, str(config_json.get("model_type")))
    with relayed_warnings(str(path)):
        return spec_from_config(config_json, str(path), list_tensors)


def spec_from_config(
    config_json: JsonObject, origin: str = "This", list_tensors: ListTensors = _no_tensors
) -> ModelSpec:
    """Makes a spec from the contents of a config.json, or refuses the model. `origin` names the config in errors."""
    family = family_of(str(config_json.get("model_type")))
    stated_bits(config_json)  # It refuses the quantization formats that macft cannot read.
    config = read_config(config_json, origin)
    refuse_unsupported_config(family, config, config_json)
    config_ties_embeddings = bool(getattr(config, "tie_word_embeddings", False))
    return ModelSpec(family, config, config_json, config_ties_embeddings, list_tensors)


def _list_tensors(files: ModelFiles, model_type: str) -> Mapping[str, TensorSource] | None:
    # A verified family's shapes follow from its config, so the Hub is asked only for another family's headers.
    must_ask_the_hub = files.on_hub and not is_verified(model_type)
    if must_ask_the_hub or files.has_weights():
        return files.headers()
    return None

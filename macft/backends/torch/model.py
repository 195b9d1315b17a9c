"""The frozen model on torch: transformers' text model, with macft's linear layers, experts and attention in it.

transformers' code owns the loop over the blocks. Each block's `forward` is replaced, and hands its call to a `RunBlock`
of the caller's, which may compile the block, checkpoint it, record it on a tape, or skip it.

A block is one transformer layer. In a `runs_on_distinct_tokens` family it runs on the flat list of distinct tokens, as
one row of shape (1, tokens, hidden_size), and only macft's attention knows where the sequences are. Other families see
padded rows.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from macft.backends.decoding.kv_cache import DecodeBatch, KVCache
from macft.backends.decoding.mixed_lora import MixedLora
from macft.backends.devices import FastPath
from macft.backends.load_spec import LoadSpec
from macft.backends.model import FrozenModel
from macft.backends.refusals import ROPE, library_errors, not_replaced
from macft.backends.token_rows import match_rows
from macft.backends.torch import blocks
from macft.backends.torch.adapter import TorchAdapter
from macft.backends.torch.arrays import ARRAY_OPS, upload
from macft.backends.torch.blocks import BlockForward, BlockOutput
from macft.backends.torch.buffers import open_stream
from macft.backends.torch.builder import build_model
from macft.backends.torch.call_check import CallCheck, find_mixer
from macft.backends.torch.forward_context import ForwardContext
from macft.backends.torch.image_inputs import DeviceImages
from macft.backends.torch.layers import attention
from macft.backends.torch.layers.attention import AttentionSettings, RowGroupLayout, VarlenLayout
from macft.backends.torch.layers.decoding import CACHE_ARGUMENTS, DecodingLayout, MixerDecoder
from macft.backends.torch.layers.lm_head import TorchLmHead
from macft.backends.torch.layers.lora import LoraLayer
from macft.backends.torch.layers.rope import LongRope
from macft.backends.torch.padded_rows import PaddedRows
from macft.data.batching.batches import MicroBatch
from macft.data.batching.padding import padded
from macft.models.blocks import Block
from macft.models.embeddings import embedding_modules

# Decoding keeps the adapter in the activations' dtype, if that copy is so small that no plan need count it.
_SHARE_OF_BUDGET_FOR_CASTS = 0.01

BlockKwargs = dict[str, Any]
RunBlock = Callable[[int, BlockForward, tuple, BlockKwargs], BlockOutput]
"""Is called in each block's place, with its index, its forward function, and the arguments for that.

The first two positional arguments are the block's module and the hidden states.
"""


@dataclass(frozen=True)
class DeviceBatch:
    """A micro-batch on the device."""

    embedding_indices: Tensor
    """(tokens,): each token's index into `embedding_rows`. transformers is given these as its `input_ids`."""
    position_ids: Tensor
    """(tokens,)"""
    embedding_rows: list[Tensor]
    """For each of the model's token embeddings, only the rows that this micro-batch uses."""
    layout: RowGroupLayout | VarlenLayout | None
    """How macft's attention finds the sequences. It is None in decoding, and where whole blocks see padded rows."""
    padded_rows: PaddedRows | None
    dropout_keys: Tensor | None
    """(tokens,): a hash of each token's prefix, from which its dropout mask is drawn."""
    is_long: Tensor | None
    """(tokens,): whether the token's sequence is past longrope's threshold."""
    decoding_layout: DecodingLayout | None
    new_token_rows: tuple[Tensor, Tensor] | None
    """Where the new tokens are in the first of `embedding_rows`, and where their trained rows are in the adapter."""
    last_layer_positions: Tensor | None
    """The flat indices that the last block must compute, or None if it computes them all."""
    token_type_ids: Tensor | None
    """(tokens,): which text of a pair each token belongs to."""
    images: DeviceImages | None
    mrope_positions: Tensor | None
    """(3, 1, tokens): what transformers takes as its `position_ids`, for sequences with images."""


class TorchModel(FrozenModel[Tensor]):
    """Builds the model and loads its weights. It needs `set_adapter` before it can run."""

    adapter: TorchAdapter
    context: ForwardContext
    lm_head: TorchLmHead
    current_batch: DeviceBatch
    """The micro-batch that the layers see."""

    def __init__(self, load_spec: LoadSpec) -> None:
        super().__init__(load_spec)
        model_spec = self.spec
        self.device = torch.device(load_spec.device.name)
        self.activation_dtype = getattr(torch, load_spec.device.activation_dtype)
        self.stream = open_stream(load_spec)
        self.context = ForwardContext(load_spec.dropout, self.stream.need_experts)
        cast = methodcaller("to", self.activation_dtype)
        self.mixed_lora = MixedLora(ARRAY_OPS, partial(upload, device=self.device), cast)
        self.backbone, self.language_model = build_model(load_spec)

        root_prefix = f"{model_spec.root}."
        self._embedding_paths = [name.removeprefix(root_prefix) for name in embedding_modules(load_spec.weights)]
        blocks_path = model_spec.block_prefix(0).removeprefix(root_prefix).removesuffix(".0")
        with library_errors(model_spec, "torch", "finding its blocks"):
            self.blocks: list[nn.Module] = [
                self.backbone.get_submodule(f"{blocks_path}.{index}") for index in range(model_spec.num_hidden_layers)
            ]
            self._load_outside_blocks(blocks_path)
        for index, module in enumerate(self.blocks):
            self._prepare_block(index, module)
        if model_spec.longrope_threshold:
            self._replace_long_rope()

        self._attention_settings = [self._settings_for(block_spec) for block_spec in model_spec.blocks]
        self.call_check = CallCheck(model_spec)
        self.lm_head = TorchLmHead(load_spec, self.stream)
        self.run_block: RunBlock = self._run_block_eagerly

    @property
    def has_static_weights(self) -> bool:
        """Whether each pass reads the same weight tensors, as a compiled block or a CUDA graph must.

        Full fine-tuning casts its weights anew for each pass, and new tokens' rows are copied into each embedding.
        """
        adapter = self.load_spec.adapter
        return not adapter.fully_trained and not adapter.tokens

    @property
    def can_compile(self) -> bool:
        """Whether `torch.compile` suits these blocks. Experts and padded rows vary too much in shape for it."""
        if not (
            self.spec.is_dense_attention
            and self.load_spec.resolved_placement.is_fully_resident
            and self.has_static_weights
        ):
            return False
        # Without the Triton kernel, the compiler would keep each dequantized matrix for the backward pass.
        layers = [layer for block in self.blocks for layer in block.modules() if isinstance(layer, LoraLayer)]
        return all(layer.scales is None or layer.uses_kernel for layer in layers)

    # Weights

    def set_adapter(self, adapter: TorchAdapter) -> None:
        self.adapter = adapter
        adapter.attach(self.blocks)
        device = self.load_spec.device
        copied_bytes = device.activation_bytes * sum(adapter.layout.sizes) if device.is_half_precision else 0
        has_room = copied_bytes <= _SHARE_OF_BUDGET_FOR_CASTS * device.budget
        self.context.cast_updates = {} if has_room else None
        self.lm_head.set_trained_rows(adapter.new_tokens, adapter.token_rows(self.spec.lm_head))

    def weights_changed(self) -> None:
        self.adapter.invalidate_dora_norms()
        self._forget_casts()

    def _forget_casts(self) -> None:
        if self.context.cast_updates:
            self.context.cast_updates.clear()

    @contextmanager
    def block_loaded(self, index: int) -> Iterator[None]:
        if index not in self.load_spec.resolved_placement.streamed:
            yield
            return
        block = self.blocks[index]
        try:
            with self.stream.load(index, partial(blocks.attach_streamed, block, self.load_spec.device)):
                self.adapter.update_dora_norms(index, block)
                yield
        finally:
            blocks.detach_streamed(block)

    # Inputs

    def upload_batch(self, batch: MicroBatch, decoding: DecodeBatch | None = None) -> DeviceBatch:
        """Puts the micro-batch on the device, and renews DoRA's norms, which no compiled or captured pass may do."""
        for index, block in enumerate(self.blocks):
            if self.load_spec.resolved_placement.is_resident(index):
                self.adapter.update_dora_norms(index, block)

        layout = None
        if batch.layout and self.spec.family.runs_on_distinct_tokens:
            layout = attention.upload_layout(batch.layout, self.device)
        padded_rows = None
        if batch.padded_rows:
            group = batch.padded_rows.groups[0]
            padded_rows = PaddedRows(
                slot_tokens=upload(group.keys, self.device),
                token_slots=upload(batch.padded_rows.token_slots, self.device),
                is_real=self._upload_optional(group.key_mask),
            )

        embedding_rows = batch.embedding_rows
        if isinstance(layout, VarlenLayout):  # A CUDA graph needs sizes that do not depend on which tokens there are.
            embedding_rows = [padded(rows, len(batch.embedding_indices) + 1) for rows in embedding_rows]
        new_token_rows = None
        if self.adapter.new_tokens:
            matches = match_rows(batch.embedding_token_ids, self.adapter.new_tokens)
            new_token_rows = (upload(matches.in_table, self.device), upload(matches.in_adapter, self.device))

        position_ids = self._upload_indices(batch.position_ids.astype(np.int64) + self.spec.first_position)
        last_layer_positions = None
        if batch.last_layer_positions is not None:
            last_layer_positions = self._upload_indices(batch.last_layer_positions)
        token_type_ids = None
        if batch.token_type_ids is not None:
            token_type_ids = self._upload_indices(batch.token_type_ids)
        images = DeviceImages(batch.images, len(position_ids), self.device) if batch.images else None
        mrope_positions = None
        if batch.mrope_positions is not None:
            mrope_positions = self._upload_indices(batch.mrope_positions[:, None])
        return DeviceBatch(
            embedding_indices=self._upload_indices(batch.embedding_indices),
            position_ids=position_ids,
            embedding_rows=[upload(rows, self.device, self.activation_dtype) for rows in embedding_rows],
            layout=layout,
            padded_rows=padded_rows,
            dropout_keys=self._upload_optional(batch.dropout_keys),
            is_long=self._upload_indices(batch.is_long) if self.spec.longrope_threshold else None,
            decoding_layout=DecodingLayout(decoding, position_ids, batch.lookahead) if decoding else None,
            new_token_rows=new_token_rows,
            last_layer_positions=last_layer_positions,
            token_type_ids=token_type_ids,
            images=images,
            mrope_positions=mrope_positions,
        )

    def _upload_indices(self, indices: np.ndarray) -> Tensor:
        return upload(indices.astype(np.int64), self.device)

    def _upload_optional(self, values: np.ndarray | None) -> Tensor | None:
        if values is None:
            return None
        return upload(values, self.device)

    # Running the model

    def switch_to(self, batch: DeviceBatch, run_block: RunBlock | None = None) -> None:
        """Makes this the micro-batch that the layers see, and `run_block` the way that the blocks are run."""
        self.current_batch = batch
        self.run_block = run_block or self._run_block_eagerly
        self.context.dropout_keys = batch.dropout_keys
        self.context.last_layer_positions = batch.last_layer_positions
        self.context.is_decoding = batch.decoding_layout is not None and self.spec.family.runs_on_distinct_tokens
        if not self.context.is_decoding:  # A training step is planned with all the memory.
            self._forget_casts()

    def forward(
        self, batch: DeviceBatch, run_block: RunBlock | None = None, through: nn.Module | None = None
    ) -> Tensor:
        """Returns the final hidden states, (tokens, hidden_size).

        `through` is a module to call instead of the backbone, such as the whole language model around it.
        """
        self.switch_to(batch, run_block)
        self._set_embeddings(batch)
        model = through or self.backbone
        options: dict[str, object] = {}
        if not self.spec.family.is_encoder:
            options["use_cache"] = False
        if batch.token_type_ids is not None:  # Every family that has token types runs on the flat list.
            options["token_type_ids"] = batch.token_type_ids[None]
        if batch.images:
            options |= batch.images.deepstack_arguments()
        position_ids = batch.position_ids[None] if batch.mrope_positions is None else batch.mrope_positions

        # Inference mode saves time in each call. Its tensors cannot be changed outside it, so no cache may keep one.
        only_fills_slots = batch.decoding_layout and batch.decoding_layout.only_fills_slots
        with attention.without_cudnn(), torch.inference_mode() if only_fills_slots else nullcontext():
            if self.spec.family.runs_on_distinct_tokens:
                output = model(input_ids=batch.embedding_indices[None], position_ids=position_ids, **options)
                return output[0][0]
            padded_rows = batch.padded_rows
            if padded_rows:
                if padded_rows.is_real is not None:
                    options["attention_mask"] = padded_rows.is_real
                if self.spec.family.offset_positions:  # It would find the padding by ids, and these are only indices.
                    options["position_ids"] = batch.position_ids[padded_rows.slot_tokens]
                output = model(input_ids=batch.embedding_indices[padded_rows.slot_tokens], **options)
                return padded_rows.unpad(output[0])
            assert batch.decoding_layout
            return self._decode_with_library_caches(batch.decoding_layout.decoding)

    def _set_embeddings(self, batch: DeviceBatch) -> None:
        """Gives each embedding this micro-batch's rows as its weight, with those of new tokens from the adapter."""
        weights = list(batch.embedding_rows)
        trained_rows = self.adapter.token_rows(self.spec.embed_tokens)
        if trained_rows is not None:
            assert batch.new_token_rows
            in_table, in_adapter = batch.new_token_rows
            weights[0] = weights[0].index_copy(0, in_table, trained_rows[in_adapter].to(weights[0].dtype))
        if batch.images:
            weights[0] = batch.images.with_features(weights[0])
        for path, weight in zip(self._embedding_paths, weights):
            self.backbone.get_submodule(path).weight = weight

    def _intercept_block(self, index: int, forward: BlockForward, *args: object, **kwargs: object) -> BlockOutput:
        """Is each block's `forward`. It wraps the original as this pass needs, and hands that to `run_block`."""
        batch = self.current_batch
        if index in self.call_check.unchecked:
            forward = partial(self.call_check.run, index, forward)
        if self.adapter.layout.fully_trained[index]:
            forward = partial(self.adapter.run_fully_trained, index, forward)

        if self.spec.family.runs_on_distinct_tokens:
            kwargs["attention_layout"] = batch.layout
            if batch.decoding_layout:
                kwargs["attention_layout"] = batch.decoding_layout.for_layer(index)
            kwargs["attention_settings"] = self._attention_settings[index]
        else:
            forward = partial(self._run_on_padded_rows, forward)
        return self.run_block(index, forward, (self.blocks[index], *args), kwargs)

    def _run_block_eagerly(self, index: int, forward: BlockForward, args: tuple, kwargs: BlockKwargs) -> BlockOutput:
        """Runs the block as it is, once any streamed weights are loaded. This is the `RunBlock` for inference."""
        if index not in self.load_spec.resolved_placement.streamed:
            return forward(*args, **kwargs)
        with self.block_loaded(index):
            return forward(*args, **kwargs)

    def _run_on_padded_rows(self, forward: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """Calls `forward`, and meanwhile tells the linear layers that their inputs are padded rows."""
        self.context.padded_rows = self.current_batch.padded_rows
        self.context.layers_called = set()
        try:
            return forward(*args, **kwargs)
        finally:
            self.context.padded_rows = None

    def _intercept_mixer(
        self, index: int, forward: Callable[..., Tensor], hidden_states: Tensor, **_kwargs: object
    ) -> Tensor:
        """Is the `forward` of a convolution or recurrence, in a block that runs on the flat list of tokens.

        hidden_states, and the result: (1, tokens, hidden_size).
        """
        batch = self.current_batch
        if batch.decoding_layout:
            decoding = batch.decoding_layout.decoding
            mixed_lora = self.context.mixed_lora
            parts = mixed_lora.parts(decoding) if mixed_lora else decoding.parts()
            return self._mixer_decoder.decode(parts, index, forward, hidden_states)
        assert batch.padded_rows
        output = self._run_on_padded_rows(forward, batch.padded_rows.pad(hidden_states[0]))
        return batch.padded_rows.unpad(output)[None]

    @cached_property
    def _mixer_decoder(self) -> MixerDecoder:
        return MixerDecoder(self.backbone.config)

    def _decode_with_library_caches(self, decoding: DecodeBatch) -> Tensor:
        """Decodes for a family whose caches only transformers knows, so that each sequence needs a pass of its own."""

        def continue_sequence(cache: KVCache, span: slice) -> Tensor:
            tokens = self.current_batch.embedding_indices[None, span]
            output = self.backbone(input_ids=tokens, use_cache=True, **cache.library_cache or {})
            # In the first pass, the model makes a cache of the kind that it needs.
            cache_names = [name for name in CACHE_ARGUMENTS if name in output]
            cache.library_cache = {name: output[name] for name in cache_names[:1]}
            return output[0][0]

        passes = [partial(continue_sequence, cache, span) for cache, span in decoding.parts()]
        # Streamed or fully trained weights are in place for only one pass at a time.
        if self.load_spec.resolved_placement.streamed or self.adapter.on_host.fully_trained:
            return torch.cat([run_pass() for run_pass in passes])
        return torch.cat(self.context.batched_decoding.run(passes))

    # Loading

    def _load_outside_blocks(self, blocks_path: str) -> None:
        """Loads the backbone's other tensors, such as its final norm. The embeddings stay on disk."""
        weights = self.load_spec.weights
        root = self.spec.root
        for path in self._embedding_paths:
            embedding = self.backbone.get_submodule(path)
            weights.require_shape(f"{root}.{path}.weight", embedding.weight.shape)
            del embedding.weight
            embedding.padding_idx = None  # It would mean another token among a micro-batch's rows.

        required = {name for name in self.backbone.state_dict() if not name.startswith(f"{blocks_path}.")}
        names = [name.removeprefix(f"{root}.") for name in weights.outside_blocks()]
        names = [name for name in names if name.removesuffix(".weight") not in self._embedding_paths]
        named_weights = ((name, weights.weight(f"{root}.{name}")) for name in names)
        blocks.load_weights(self.backbone, root, named_weights, required, self.load_spec)

    def _prepare_block(self, index: int, module: nn.Module) -> None:
        blocks.replace_layers(module, self.spec.blocks[index], self.load_spec, self.context)
        blocks.load_block(module, index, self.load_spec)
        mixer = find_mixer(module)
        if mixer and self.spec.family.runs_on_distinct_tokens:
            mixer.forward = partial(self._intercept_mixer, index, mixer.forward)
        # The class's function, and not a bound method, so that one compiled function serves every block.
        module.forward = partial(self._intercept_block, index, type(module).forward)

    def _replace_long_rope(self) -> None:
        if not hasattr(self.backbone, "rotary_emb"):
            raise not_replaced(self.spec, "torch", "transformers", ROPE)
        rope = self.spec.rope(0)
        assert rope
        self.backbone.rotary_emb = LongRope(rope, self.device, lambda: self.current_batch.is_long)

    def _settings_for(self, block_spec: Block) -> AttentionSettings:
        vision = self.spec.vision
        return AttentionSettings(
            window=block_spec.attention.window if block_spec.attention else None,
            cap=self.spec.attention_cap,
            causal=not self.spec.family.is_encoder,
            fused=self.load_spec.device.uses(FastPath.FUSED_ATTENTION),
            sees_whole_images=bool(
                vision and block_spec.attention and vision.is_bidirectional_in(block_spec.attention)
            ),
        )

"""The frozen model on MLX: mlx-lm's text model, with macft's layers in it.

mlx-lm's code owns the loop over the blocks. For each pass, a proxy takes each block's place and hands its call to a
function of the caller's, which may compile the block, record it on a tape, or skip it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, TypeAlias

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from macft.backends.decoding.kv_cache import DecodeBatch, KVCache
from macft.backends.decoding.mixed_lora import MixedLora
from macft.backends.load_spec import LoadSpec
from macft.backends.mlx.adapter import MlxAdapter
from macft.backends.mlx.arrays import ARRAY_OPS, Arrays, split, upload
from macft.backends.mlx.block_tensors import block_tensors
from macft.backends.mlx.blocks import MlxBlock
from macft.backends.mlx.buffers import SharedBuffer
from macft.backends.mlx.builder import build_model
from macft.backends.mlx.forward_context import BlockContext, DeviceBatch, ForwardContext
from macft.backends.mlx.layers.embedding import BatchEmbedding
from macft.backends.mlx.layers.flat_cache import POSITIONS, SHARED_KV, TOKEN_TYPE_IDS, FlatCache
from macft.backends.mlx.layers.lm_head import MlxLmHead
from macft.backends.mlx.layers.mixed_lora import project_mixed
from macft.backends.mlx.module_tree import ItemRef, find_item, load_parameters, parameter_refs
from macft.backends.mlx.padded_rows import PaddedRows
from macft.backends.mlx.pytree import FlatTree, flatten
from macft.backends.mlx.row_groups import upload_lookahead, upload_row_groups
from macft.backends.model import FrozenModel
from macft.backends.refusals import refusal
from macft.backends.streaming.stream import WeightStream
from macft.backends.token_rows import match_rows
from macft.data.batching.batches import MicroBatch
from macft.data.batching.layouts import RowGroups
from macft.models.embeddings import embedding_modules
from macft.models.rope import mrope_cos_and_sin

DEEPSTACK = "deepstack"
"""The keyword under which a block's arguments bring what is added to its output, (tokens, 1, hidden_size)."""


class BlockArguments(NamedTuple):
    """What mlx-lm called a block with. The first array in them is the hidden states."""

    args: tuple[object, ...]
    kwargs: dict[str, object]

    def flatten(self) -> FlatTree:
        return flatten((self.args, self.kwargs))


class ModelInputs(NamedTuple):
    """The arguments of the text model."""

    tokens: mx.array
    """Indices into the batch's embedding rows: (tokens, 1) for the flat list, and otherwise (rows, length)."""
    cache_or_mask: list[FlatCache] | mx.array | None
    """The caches that carry the flat list's positions or, for an encoder on padded rows, which tokens are real."""
    deepstack: Sequence[mx.array] = ()
    """For each of the first blocks, the images' features that are added to its output. Text has zeros."""


BlockOutput: TypeAlias = mx.array | tuple
"""The hidden states, or a tuple that begins with them."""
RunBlock = Callable[[int, BlockArguments], BlockOutput]
"""Is called in each block's place, with its index."""
MakeInputs = Callable[..., ModelInputs]
"""See `MlxModel.input_factory`."""


class _BlockProxy:
    """Has a block's attributes, and hands its call to `run`."""

    def __init__(self, block: nn.Module, run: Callable[[BlockArguments], BlockOutput]) -> None:
        self._block = block
        self._run = run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    def __call__(self, *args: object, **kwargs: object) -> BlockOutput:
        return self._run(BlockArguments(args, kwargs))


def _run_with_deepstack(
    run_block: RunBlock, deepstack: Sequence[mx.array], index: int, arguments: BlockArguments
) -> BlockOutput:
    """mlx-lm knows no deepstack. As one of a block's arguments, it is compiled and differentiated like the others."""
    if index < len(deepstack):
        arguments = BlockArguments(arguments.args, arguments.kwargs | {DEEPSTACK: deepstack[index]})
    return run_block(index, arguments)


class MlxModel(FrozenModel[mx.array]):
    """Builds the model and loads its weights. It needs `set_adapter` before it can run."""

    adapter: MlxAdapter
    context: ForwardContext
    lm_head: MlxLmHead

    def __init__(self, load_spec: LoadSpec) -> None:
        super().__init__(load_spec)
        model_spec = self.spec
        self.context = ForwardContext(load_spec.device, load_spec.dropout)
        self.activation_dtype = getattr(mx, load_spec.device.activation_dtype)
        self.mixed_lora = MixedLora(ARRAY_OPS, upload, methodcaller("astype", self.activation_dtype))
        self.library_model = build_model(model_spec)
        self.backbone = self._find_module(model_spec.root).get()
        """The text model, which ends at the final hidden states."""
        self._block_list = self._find_module(model_spec.block_prefix(0).removesuffix(".0")).get()
        """The list that mlx-lm loops over."""
        if len(self._block_list) != model_spec.num_hidden_layers:
            raise refusal(model_spec, "MLX", f"mlx-lm gives it {len(self._block_list)} blocks")

        self.embeddings = [self._replace_embedding(name) for name in embedding_modules(load_spec.weights)]
        self._remove_library_head()
        self._load_outside_blocks()
        self.blocks = [
            MlxBlock(module, index, load_spec, self.context) for index, module in enumerate(self._block_list)
        ]
        for block in self.blocks:
            block.load_weights()
        self.stream = WeightStream(load_spec, SharedBuffer)
        self.lm_head = MlxLmHead(load_spec, self.stream)

    # Weights

    def set_adapter(self, adapter: MlxAdapter) -> None:
        self.adapter = adapter
        self._update_head_rows()

    def weights_changed(self) -> None:
        self.adapter.dora_norms.clear()
        self._update_head_rows()

    @contextmanager
    def block_loaded(self, index: int) -> Iterator[None]:
        """Has the block's matrices in place. All that reads a streamed block must be evaluated within the `with`."""
        if index not in self.load_spec.resolved_placement.streamed:
            self._update_dora_norms(index)
            yield
            return
        block = self.blocks[index]
        reads_experts_on_demand = self.stream.reads_experts_on_demand and self.spec.blocks[index].experts
        try:
            with self.stream.load(index, block.attach_streamed):
                if reads_experts_on_demand:
                    self.context.need_experts = self.stream.need_experts
                self._update_dora_norms(index)
                yield
        finally:
            self.context.need_experts = None
            block.detach_streamed()

    # Inputs

    def upload_batch(self, batch: MicroBatch) -> DeviceBatch:
        """Puts on the device what the blocks need of the micro-batch."""
        device_batch: DeviceBatch = {}
        if isinstance(batch.layout, RowGroups) and self.spec.family.runs_on_distinct_tokens:
            device_batch["row_groups"] = upload_row_groups(batch.layout)
        if batch.padded_rows:
            device_batch["padded_rows"] = [
                upload(batch.padded_rows.groups[0].keys),
                upload(batch.padded_rows.token_slots),
            ]
        if batch.dropout_keys is not None:
            device_batch["dropout_keys"] = upload(batch.dropout_keys)
        if self.spec.longrope_threshold:
            device_batch["is_long"] = upload(batch.is_long)
        if batch.images and batch.mrope_positions is not None:
            device_batch["mrope"] = [upload(values[:, None, None]) for values in self._mrope(batch.mrope_positions)]
        return device_batch

    def input_factory(self, batch: MicroBatch, device_batch: DeviceBatch) -> MakeInputs:
        """Returns `make_inputs`, which loads this micro-batch's rows into the embeddings, and returns `ModelInputs`.

        Each pass must call it anew, since mlx-lm may change its inputs. To differentiate by the new tokens' embeddings,
        pass them as `trained_rows`, (new tokens, hidden_size). The same goes for the `features` of `ImageInputs`.
        """
        dtype = self.activation_dtype
        factor = self.spec.family.mlx.embedding_factor(self.spec.config)
        embedding_rows = [upload(rows, dtype) for rows in batch.embedding_rows]
        if factor != 1:
            embedding_rows[0] = (upload(batch.embedding_rows[0], mx.float32) * factor).astype(dtype)
        make_arguments = self._argument_factory(batch, device_batch)
        current_rows = self.adapter.token_rows(self.spec.embed_tokens)
        images = batch.images
        current_features = upload(images.features) if images else None

        def make_inputs(
            trained_rows: mx.array | None = current_rows, features: mx.array | None = current_features
        ) -> ModelInputs:
            for embedding, rows in zip(self.embeddings, embedding_rows):
                embedding.weight = rows
            if trained_rows is not None:
                # A gather from the frozen and the trained rows together, so that a gradient reaches the latter.
                all_rows = mx.concatenate([embedding_rows[0], (trained_rows * factor).astype(dtype)])
                matches = match_rows(batch.embedding_token_ids, self.adapter.new_tokens)
                sources = np.arange(len(embedding_rows[0]))
                sources[matches.in_table] = len(sources) + matches.in_adapter
                self.embeddings[0].weight = all_rows[upload(sources)]
            if images is None or features is None:
                return make_arguments()

            first, *later = split(features, [1] * features.shape[1], axis=1)
            token_rows = self.embeddings[0].weight[: -len(features)]
            self.embeddings[0].weight = mx.concatenate([token_rows, (first.squeeze(1) * factor).astype(dtype)])
            zeros = mx.zeros((len(batch.embedding_indices), 1, self.spec.hidden_size), dtype)
            at_images = zeros.at[upload(images.positions)]
            deepstack = [at_images.add(layer_features.astype(dtype)) for layer_features in later]
            return make_arguments()._replace(deepstack=deepstack)

        return make_inputs

    def flat_inputs(self, tokens: mx.array, positions: mx.array, token_type_ids: mx.array | None = None) -> ModelInputs:
        """Returns the arguments for a flat list of tokens. Each array is (tokens,)."""
        cache_items: dict[str, mx.array | None] = {POSITIONS: positions}
        if token_type_ids is not None:
            cache_items[TOKEN_TYPE_IDS] = token_type_ids
        if self.spec.num_residual_streams > 1:  # Gemma 3n shares keys and values through its caches.
            cache_items[SHARED_KV] = None
        num_caches = self.spec.num_hidden_layers + 1
        return ModelInputs(tokens[:, None], [FlatCache(cache_items) for _ in range(num_caches)])

    def _argument_factory(self, batch: MicroBatch, device_batch: DeviceBatch) -> Callable[[], ModelInputs]:
        spec = self.spec
        tokens = upload(batch.embedding_indices)
        if spec.family.runs_on_distinct_tokens:
            positions = upload(batch.rope_positions + spec.first_position)
            token_type_ids = None
            if batch.token_type_ids is not None:
                token_type_ids = upload(batch.token_type_ids)
            return partial(self.flat_inputs, tokens, positions, token_type_ids)
        if not batch.padded_rows:  # Decoding, with mlx-lm's own caches.
            return lambda: ModelInputs(tokens[None], None)

        slot_tokens, _ = device_batch["padded_rows"]
        key_mask = batch.padded_rows.groups[0].key_mask
        if key_mask is None:
            return lambda: ModelInputs(tokens[slot_tokens], None)
        return lambda: ModelInputs(tokens[slot_tokens], upload(key_mask))

    def _mrope(self, positions: np.ndarray) -> np.ndarray:
        """Returns the cosines and sines for `positions`, (3, tokens). All blocks that have attention rotate alike."""
        spec = self.spec
        assert spec.vision and spec.vision.mrope_section
        rope = next(filter(None, map(spec.rope, range(spec.num_hidden_layers))))
        return mrope_cos_and_sin(rope, spec.vision.mrope_section, positions)

    # Running the model

    def forward(
        self, inputs: ModelInputs, device_batch: DeviceBatch, run_block: RunBlock, through: nn.Module | None = None
    ) -> mx.array:
        """Runs the backbone with `run_block` in each block's place. Returns the hidden states, (tokens, hidden_size).

        `through` is another module to call instead, such as the whole `library_model` when the model is checked.
        """
        model = through or self.backbone
        if inputs.deepstack:
            run_block = partial(_run_with_deepstack, run_block, inputs.deepstack)
        with self._blocks_replaced_by(run_block):
            if self.spec.family.is_encoder:
                hidden = model(inputs.tokens, inputs.cache_or_mask)
            else:
                hidden = model(inputs.tokens, cache=inputs.cache_or_mask)
        hidden = hidden.reshape(-1, hidden.shape[-1])
        padded_rows = self._rows_seen_by_blocks(device_batch)
        if padded_rows:
            return hidden[padded_rows.token_slots]
        return hidden

    def decode(self, batch: MicroBatch, decoding: DecodeBatch) -> mx.array:
        """Returns the final hidden states, (tokens, hidden_size), of tokens that continue their KV caches."""
        device_batch = self.upload_batch(batch)
        device_batch["decoding"] = decoding
        device_batch["cache_views"] = {}
        if batch.lookahead is not None:
            spans = [span for _, span in decoding.parts()]
            device_batch["prefill_lookaheads"] = [upload_lookahead(batch.lookahead[None, span]) for span in spans]
        inputs = self.input_factory(batch, device_batch)()

        def run_block(index: int, arguments: BlockArguments) -> BlockOutput:
            return self.run_block_eagerly(index, device_batch, arguments)

        if self.spec.family.runs_on_distinct_tokens:
            return self.forward(inputs, device_batch, run_block)

        # Only mlx-lm knows the form of this family's caches, so each sequence needs a pass of its own.
        def continue_sequence(cache: KVCache, span: slice) -> mx.array:
            cache.library_cache = cache.library_cache or make_prompt_cache(self.library_model)
            return self.backbone(inputs.tokens[:, span], cache=cache.library_cache)[0]

        passes = [partial(continue_sequence, cache, span) for cache, span in decoding.parts()]
        with self._blocks_replaced_by(run_block):
            # Streamed or fully trained weights are in place for only one pass at a time.
            if self.load_spec.resolved_placement.streamed or self.adapter.on_host.fully_trained:
                return mx.concatenate([run_pass() for run_pass in passes])
            return mx.concatenate(self.context.batched_decoding.run(passes))

    def apply_block(
        self,
        index: int,
        vector: mx.array,
        device_batch: DeviceBatch,
        arguments: BlockArguments,
        saved_outputs: Arrays | None = None,
        is_compiled: bool = False,
    ) -> tuple[BlockOutput, Arrays]:
        """Calls a block with the trained tensors in `vector`, and returns its output and its linear layers' outputs.

        The backward pass gives the latter back as `saved_outputs`. Without them, no gradient may be taken.
        """
        layout = self.adapter.layout
        block = self.blocks[index]
        tensors = block_tensors(vector, layout, index, self.activation_dtype)
        block_context = BlockContext(
            layer_index=index,
            batch=device_batch,
            trained=tensors.by_name,
            lora_scales=layout.lora_scales[index],
            lora_groups=tensors.lora_groups,
            saved_outputs=saved_outputs or {},
            padded_rows=self._rows_seen_by_blocks(device_batch),
            forward_only=saved_outputs is None,
            is_compiled=is_compiled,
        )
        if self.context.mixed_lora:
            block_context.projections = partial(project_mixed, self.context.mixed_lora, block.layers)
        kwargs = dict(arguments.kwargs)
        deepstack = kwargs.pop(DEEPSTACK, None)
        self.context.block = block_context
        try:
            with block.using_fully_trained(block_context.trained, layout.fully_trained[index]):
                output = block.module(*arguments.args, **kwargs)
            if deepstack is not None:
                output = output + deepstack
            block.check_replacements_ran(block_context)
            return output, block_context.outputs
        finally:
            self.context.block = BlockContext()

    def run_block_eagerly(self, index: int, device_batch: DeviceBatch, arguments: BlockArguments) -> BlockOutput:
        """Loads and runs a block with no tape and no compiling, as in decoding."""
        with self.block_loaded(index):
            output, linear_outputs = self.apply_block(index, self.adapter.vector(index), device_batch, arguments)
            if self.load_spec.resolved_placement.is_resident(index):
                mx.async_eval(flatten(output).arrays)
            else:  # Anything that is still lazy would read the buffer after the next block has overwritten it.
                mx.eval(flatten(output).arrays, linear_outputs)
        return output

    @contextmanager
    def pass_suspended(self) -> Iterator[None]:
        """Restores this pass's proxies after the `with`, in which other micro-batches of its group install theirs."""
        proxies = list(self._block_list)
        yield
        self._block_list[:] = proxies

    @contextmanager
    def _blocks_replaced_by(self, run_block: RunBlock) -> Iterator[None]:
        self._block_list[:] = [
            _BlockProxy(block.module, partial(run_block, index)) for index, block in enumerate(self.blocks)
        ]
        try:
            yield
        finally:
            self._block_list[:] = [block.module for block in self.blocks]

    def _rows_seen_by_blocks(self, device_batch: DeviceBatch) -> PaddedRows | None:
        """Returns the padded rows, for a family whose whole blocks run on them and not on the flat list."""
        if "padded_rows" not in device_batch or self.spec.family.runs_on_distinct_tokens:
            return None
        return PaddedRows(*device_batch["padded_rows"])

    def _update_dora_norms(self, index: int) -> None:
        adapter = self.adapter
        if not adapter.is_dora:
            return
        block = self.blocks[index]
        if index not in adapter.dora_norms:
            adapter.dora_norms[index] = block.dora_norms(adapter.tensors(index), adapter.layout.lora_scales[index])
        for path, norms in adapter.dora_norms[index].items():
            block.layers[path].set_arrays({"dora_norms": norms})

    def _update_head_rows(self) -> None:
        if not self.load_spec.has_lm_head:
            return
        rows = self.adapter.token_rows(self.spec.lm_head)
        if rows is not None:
            self.lm_head.set_trained_rows(self.adapter.new_tokens, rows)

    # Loading

    def _find_module(self, name: str) -> ItemRef:
        """Finds a module by its name in transformers."""
        mlx_name = self.spec.mlx_layout.mlx_module(name)
        item = find_item(self.library_model, mlx_name)
        if not item:
            raise refusal(self.spec, "MLX", f"mlx-lm has no {mlx_name}")
        return item

    def _replace_embedding(self, name: str) -> BatchEmbedding:
        item = self._find_module(name)
        self.load_spec.weights.require_shape(f"{name}.weight", item.get().weight.shape)
        embedding = BatchEmbedding()
        item.set(embedding)
        return embedding

    def _remove_library_head(self) -> None:
        """Puts the identity in the place of mlx-lm's LM head, since macft applies the head itself, in chunks."""
        name = "lm_head" if self.spec.tie_word_embeddings else self.spec.lm_head
        item = find_item(self.library_model, self.spec.mlx_layout.mlx_module(name))
        if item:
            item.set(nn.Identity())

    def _load_outside_blocks(self) -> None:
        """Loads the backbone's other tensors, such as its final norm. The embeddings stay on disk."""
        weights = self.load_spec.weights
        layout = self.spec.mlx_layout
        blocks_prefix = layout.mlx_name(self.spec.block_prefix(0)).removesuffix("0")
        all_refs = parameter_refs(self.backbone, layout.mlx_root)
        refs = {name: item for name, item in all_refs.items() if not name.startswith(blocks_prefix)}

        embedding_names = embedding_modules(weights)
        names = [name for name in weights.outside_blocks() if name.removesuffix(".weight") not in embedding_names]
        load_parameters(refs, ((name, weights.weight(name)) for name in names), self.load_spec)

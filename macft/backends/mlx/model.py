"""The frozen model: mlx-lm's text model, with macft's layers in it and a proxy in each block's place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from macft.backends.decoding.caches import Cache, Decoding
from macft.backends.mlx import library
from macft.backends.mlx.arrays import upload
from macft.backends.mlx.blocks import MlxBlock, fill_plain, own_slots, slot_at
from macft.backends.mlx.buffers import SharedBuffer
from macft.backends.mlx.call import Arrays, Binding, Call, Rows
from macft.backends.mlx.layers.attention import upload_layout
from macft.backends.mlx.layers.head import Head
from macft.backends.mlx.layers.replacements import FlatCache, TokenTable
from macft.backends.mlx.trained import Trained, named_pieces
from macft.backends.mlx.trees import flatten
from macft.backends.model_runner import LoadSpec
from macft.backends.refusals import refusal
from macft.backends.streaming.stream import Stream
from macft.backends.token_rows import matches
from macft.data.batching.batches import MicroBatch
from macft.data.batching.layouts import RowGroups
from macft.models.embeddings import token_tables

Context = dict[str, Any]


class _Proxy:
    """Has a block's attributes, and hands its call to macft."""

    def __init__(self, block: nn.Module, run: Callable[..., Any]) -> None:
        self._block, self._run = block, run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs)


class MlxModel:
    trained: Trained

    def __init__(self, load_spec: LoadSpec) -> None:
        self.architecture = architecture = load_spec.weights.architecture
        self.load_spec, self.call = load_spec, Call(load_spec.device, load_spec.dropout)
        self.activation_dtype = getattr(mx, load_spec.device.activation_dtype)
        self.whole = library.build(architecture)
        self.backbone, self._layers = (
            self._at(architecture.root),
            self._at(architecture.block_prefix(0).removesuffix(".0")),
        )
        if len(self._layers) != architecture.num_layers:
            raise refusal(architecture, "MLX", f"mlx-lm gives it {len(self._layers)} blocks")
        self._tables = [self._token_table(name) for name in token_tables(load_spec.weights)]
        # macft applies the head itself, in chunks.
        head = "lm_head" if architecture.tied else architecture.lm_head
        if slot := slot_at(self.whole, architecture.mlx_layout.mlx_module(head)):
            slot[0][slot[1]] = nn.Identity()
        self._load_outside()
        self.blocks = [MlxBlock(module, index, load_spec, self.call) for index, module in enumerate(self._layers)]
        for block in self.blocks:
            block.fill()
        self.stream = Stream(load_spec, SharedBuffer)
        self.head = Head(load_spec, self.stream)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Other passes may run meanwhile, each with proxies of its own."""
        own = list(self._layers)
        yield
        self._layers[:] = own

    @contextmanager
    def holding(self, index: int) -> Iterator[None]:
        """With the block's matrices in it. All that reads them must be evaluated within."""
        if index not in self.load_spec.placed.streamed:
            self._give_norms(index)
            yield
            return
        picks = self.stream.picks_experts and self.architecture.blocks[index].experts
        try:
            with self.stream.borrowed(index, self.blocks[index].lend):
                self.call.need_experts = self.stream.need_experts if picks else None
                self._give_norms(index)
                yield
        finally:
            self.call.need_experts = None
            self.blocks[index].take_back()

    def context(self, batch: MicroBatch) -> Context:
        """What the micro-batch gives to each block."""
        context = (
            upload_layout(batch.layout) if isinstance(batch.layout, RowGroups) and self.architecture.family.flat else {}
        )
        if batch.rows:
            context["rows"] = [upload(batch.rows.groups[0].keys), upload(batch.rows.back)]
        if batch.dropout_keys is not None:
            context["token_keys"] = upload(batch.dropout_keys)
        if self.architecture.long_after:
            context["is_long"] = upload(batch.is_long)
        return context

    def inputs(self, batch: MicroBatch, context: Context) -> Callable[..., tuple[Any, ...]]:
        """Makes the text model's arguments, anew for each pass, since it may change them. It can take trained rows."""
        tables = [upload(rows, self.activation_dtype) for rows in batch.tables]
        if (factor := self.architecture.family.mlx_embedding_factor(self.architecture.config)) != 1:
            tables[0] = (upload(batch.tables[0], mx.float32) * factor).astype(self.activation_dtype)
        arguments, present = self._arguments(batch, context), self.trained.token_rows(self.architecture.embedding)

        def make(trained: mx.array | None = present) -> tuple[Any, ...]:
            for table, rows in zip(self._tables, tables):
                table.weight = rows
            if trained is not None:
                places, own = matches(batch.table_tokens, self.trained.adapter.tokens)
                order = np.arange(len(tables[0]))
                order[places] = len(order) + own
                self._tables[0].weight = mx.concatenate([tables[0], (trained * factor).astype(self.activation_dtype)])[
                    upload(order)
                ]
            return arguments()

        return make

    def _arguments(self, batch: MicroBatch, context: Context) -> Callable[[], tuple[Any, ...]]:
        architecture, tokens = self.architecture, upload(batch.tokens)
        if architecture.family.flat:
            held: dict[str, Any] = {"positions": upload(batch.positions + architecture.first_position)}
            if architecture.streams > 1:  # Gemma 3n shares keys through its caches.
                held["shared"] = None
            return lambda: (tokens[:, None], [FlatCache(held) for _ in range(architecture.num_layers + 1)])
        if not batch.rows:
            return lambda: (tokens[None], None)
        real = batch.rows.groups[0].real_keys
        return lambda: (tokens[context["rows"][0]], None if real is None else upload(real))

    def hidden(
        self, inputs: tuple[Any, ...], context: Context, run_block: Callable[..., Any], through: Any = None
    ) -> mx.array:
        """The last hidden state of each distinct token. Each block is `run_block(index, args, kwargs)`."""
        tokens, second = inputs
        with self._proxied(run_block):
            model = through or self.backbone
            states = model(tokens, second) if self.architecture.family.is_encoder else model(tokens, cache=second)
        states = states.reshape(-1, states.shape[-1])
        return states[context["rows"][1]] if "rows" in context and not self.architecture.family.flat else states

    def decode(self, batch: MicroBatch, decoding: Decoding, vectors: list[mx.array]) -> mx.array:
        """The same, for rows that continue their caches."""
        context = self.context(batch) | {"decoding": decoding, "masks": {}}
        inputs = self.inputs(batch, context)()

        def run_block(index: int, args: Any, kwargs: Any) -> Any:
            return self.run_alone(index, vectors[index], context, args, kwargs)[0]

        def continued(cache: Cache, span: slice) -> mx.array:
            cache.library = cache.library or make_prompt_cache(self.whole)
            return self.backbone(inputs[0][:, span], cache=cache.library)[0]

        if self.architecture.family.flat:
            return self.hidden(inputs, context, run_block)
        passes = [partial(continued, *part) for part in decoding.parts()]
        with self._proxied(run_block):  # Streamed or trained weights are lent to one pass at a time.
            return mx.concatenate(
                [run() for run in passes]
                if self.load_spec.placed.streamed or self.trained.adapter.whole
                else self.call.shared.run(passes)
            )

    def run(
        self, index: int, vector: mx.array, context: Context, known: Arrays | None, args: Any, kwargs: Any
    ) -> tuple[Any, Arrays]:
        """A block's result, and the outputs of its linear layers. Only the backward pass gives `known` ones."""
        parameters = self.trained.parameters
        trained, scales = named_pieces(vector, parameters.shapes[index]), parameters.scales[index]
        rows = Rows(*context["rows"]) if "rows" in context and not self.architecture.family.flat else None
        binding = self.call.binding = Binding(
            index, context, trained, scales, known or {}, rows=rows, forward_only=known is None
        )
        try:
            with self.blocks[index].with_whole_tensors(trained, parameters.whole[index]):
                result = self.blocks[index].module(*args, **kwargs)
            self.blocks[index].check_calls(binding)
            return result, binding.outputs
        finally:
            self.call.binding = Binding()

    def run_alone(self, index: int, vector: mx.array, context: Context, args: Any, kwargs: Any) -> tuple[Any, Arrays]:
        """With no tape and no compiling, as in decoding."""
        with self.holding(index):
            result, outputs = self.run(index, vector, context, None, args, kwargs)
            if self.load_spec.placed.holds(index):
                mx.async_eval(flatten(result)[0])
            else:
                mx.eval(flatten(result)[0], outputs)
        return result, outputs

    def _give_norms(self, index: int) -> None:
        trained, block = self.trained, self.blocks[index]
        if trained.is_dora and index not in trained.norms:
            trained.norms[index] = block.measure(trained.tensors(index), trained.parameters.scales[index])
        for path, norms in trained.norms.get(index, {}).items():
            dict.update(block.layers[path], norms=norms)

    @contextmanager
    def _proxied(self, run_block: Callable[..., Any]) -> Iterator[None]:
        self._layers[:] = [_Proxy(block.module, partial(run_block, index)) for index, block in enumerate(self.blocks)]
        try:
            yield
        finally:
            self._layers[:] = [block.module for block in self.blocks]

    def _at(self, module: str) -> Any:
        name = self.architecture.mlx_layout.mlx_module(module)
        if not (slot := slot_at(self.whole, name)):
            raise refusal(self.architecture, "MLX", f"mlx-lm has no {name}")
        return slot[0][slot[1]]

    def _token_table(self, module: str) -> TokenTable:
        self.load_spec.weights.require_shape(f"{module}.weight", self._at(module).weight.shape)
        slot = slot_at(self.whole, self.architecture.mlx_layout.mlx_module(module))
        assert slot
        slot[0][slot[1]] = table = TokenTable()
        return table

    def _load_outside(self) -> None:
        weights, layout = self.load_spec.weights, self.architecture.mlx_layout
        blocks, tables = layout.mlx_name(self.architecture.block_prefix(0)).removesuffix("0"), token_tables(weights)
        slots = {
            name: slot
            for name, slot in own_slots(self.backbone, layout.mlx_root).items()
            if not name.startswith(blocks)
        }
        names = (name for name in weights.outside_blocks() if name.removesuffix(".weight") not in tables)
        fill_plain(slots, ((name, weights.weight(name)) for name in names), self.load_spec)

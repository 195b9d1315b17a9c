"""The frozen model: transformers' text model, with macft's linear layers, experts and attention in it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from macft.backends.decoding.caches import Cache, Decoding
from macft.backends.devices import FastPath
from macft.backends.model_runner import LoadSpec
from macft.backends.refusals import ROPE, library_errors, not_replaced
from macft.backends.token_rows import matches
from macft.backends.torch import library
from macft.backends.torch.arrays import upload
from macft.backends.torch.buffers import open_stream
from macft.backends.torch.call_check import CallCheck, find_mixer
from macft.backends.torch.kernels import elementwise
from macft.backends.torch.layers import attention
from macft.backends.torch.layers.attention import AttentionSettings, InSequences, Places
from macft.backends.torch.layers.decoding import CACHE_ARGUMENTS, AfterCaches, Mixers
from macft.backends.torch.layers.head import Head
from macft.backends.torch.layers.lora import Adapted
from macft.backends.torch.layers.rows import Call, Rows, spread
from macft.backends.torch.trained import Trained
from macft.data.batching.batches import MicroBatch
from macft.data.batching.objectives import padded
from macft.models.embeddings import token_tables

_FEW = 16
BlockRunner = Callable[[int, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Runs a block, given its index, its forward function and its arguments."""


@dataclass(frozen=True)
class Context:
    """A micro-batch on the device."""

    tokens: Tensor
    positions: Tensor
    tables: list[Tensor]
    places: Places | None
    rows: Rows | None
    token_keys: Tensor | None
    is_long: Tensor | None
    caches: AfterCaches | None = None
    trained_rows: tuple[Tensor, ...] = ()
    """Their places in the first table, and in the adapter."""
    needed: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        """All that a recorded graph reads."""
        assert isinstance(self.places, InSequences)
        given = [self.tokens, self.positions, *self.tables, self.token_keys, self.is_long]
        return [
            t for t in (*given, self.places.keys, self.places.query_starts, self.places.key_starts) if t is not None
        ]


class _LongRope(nn.Module):
    """transformers' own switches a whole batch by its longest row."""

    def __init__(self, model: "TorchModel") -> None:
        super().__init__()
        rope = model.architecture.rope(0)
        assert rope and rope.long_frequencies is not None
        self.frequencies = upload(np.stack([rope.frequencies, rope.long_frequencies]).astype(np.float32), model.device)
        self.magnitude, self.is_long = rope.magnitude, lambda: model.context_in_use.is_long

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        turns = (position_ids[..., None] * self.frequencies[self.is_long()]).repeat(1, 1, 2)
        return tuple((part * self.magnitude).to(x.dtype) for part in (turns.cos(), turns.sin()))


class TorchModel:
    context_in_use: Context
    trained: Trained

    def __init__(self, load_spec: LoadSpec) -> None:
        self.architecture = architecture = load_spec.weights.architecture
        self.device, self.activation_dtype = (
            torch.device(load_spec.device.name),
            getattr(torch, load_spec.device.activation_dtype),
        )
        self.stream = open_stream(load_spec)
        self._load_spec, self.call = load_spec, Call(load_spec.dropout, self.stream.need_experts)
        self.backbone, self.whole = library.build(load_spec)
        self._tables = [name.removeprefix(f"{architecture.root}.") for name in token_tables(load_spec.weights)]
        layers = architecture.block_prefix(0).removeprefix(f"{architecture.root}.").removesuffix(".0")
        with library_errors(architecture, "torch", "finding its blocks"):
            self.blocks = [self.backbone.get_submodule(f"{layers}.{index}") for index in range(architecture.num_layers)]
            self._load_outside(layers)
        is_fused = (load_spec.device.kind, load_spec.device.dtype) == ("cpu", "float32")
        is_fused = is_fused and architecture.family.verified and not load_spec.adapter.whole
        for index, (module, block) in enumerate(zip(self.blocks, architecture.blocks)):
            library.adapt(module, block, load_spec, self.call)
            wanted = {name for name in module.state_dict() if not re.search(r"activation\.|feature_keys$", name)}
            library.fill(
                module,
                block.prefix,
                load_spec.weights.block(index, matrices=load_spec.holds_matrices(index)),
                wanted,
                load_spec,
            )
            if is_fused:
                elementwise.fuse(module)
            if architecture.family.flat and (mixer := find_mixer(module)):
                mixer.forward = partial(self._mix_rows, index, mixer.forward)
            module.forward = partial(self._run_block, index, type(module).forward)
        if architecture.long_after:
            if not hasattr(self.backbone, "rotary_emb"):
                raise not_replaced(architecture, "torch", ROPE)
            self.backbone.rotary_emb = _LongRope(self)
        causal, fused = not architecture.family.is_encoder, load_spec.device.uses(FastPath.FUSED_ATTENTION)
        self._settings = [
            AttentionSettings(
                block.attention.window if block.attention else None, architecture.attention_cap, causal, fused
            )
            for block in architecture.blocks
        ]
        self.call_check = CallCheck(architecture)
        self.head = Head(load_spec, self.stream)
        self.runner: BlockRunner = self._plainly

    @property
    def can_compile(self) -> bool:
        """Without the kernel, the compiler would keep each unpacked matrix. Experts and rows vary too much in shape."""
        layers = [layer for block in self.blocks for layer in block.modules() if isinstance(layer, Adapted)]
        has_kernel = all(layer.scales is None or layer.uses_kernel for layer in layers)
        return (
            has_kernel and self.architecture.is_dense_attention and self._load_spec.placed.is_whole and self.is_static
        )

    @property
    def is_static(self) -> bool:
        """Whether each pass reads the same tensors, as a compiled or recorded one must."""
        return not self._load_spec.adapter.whole and not self._load_spec.adapter.tokens

    def use(self, trained: Trained) -> None:
        self.trained = trained
        trained.attach(self.blocks)

    @contextmanager
    def holding(self, index: int) -> Iterator[None]:
        """With the block's matrices in it."""
        if index not in self._load_spec.placed.streamed:
            yield
            return
        try:
            with self.stream.borrowed(index, partial(library.lend, self.blocks[index], self._load_spec.device)):
                self.trained.measure(index, self.blocks[index])
                yield
        finally:
            library.take_back(self.blocks[index])

    def turn_to(self, context: Context, runner: BlockRunner | None = None) -> None:
        """Makes it the micro-batch that the layers see."""
        self.context_in_use, self.runner, self.call.token_keys = context, runner or self._plainly, context.token_keys
        self.call.needed = context.needed
        self.call.is_decoding = bool(context.caches) and self.architecture.family.flat and len(context.tokens) <= _FEW

    def context(self, batch: MicroBatch, decoding: Decoding | None = None) -> Context:
        def moved(values: np.ndarray | None) -> Any:
            return None if values is None else upload(values, self.device)

        for index in filter(self._load_spec.placed.holds, range(len(self.blocks))):
            self.trained.measure(index, self.blocks[index])
        is_flat, rows = self.architecture.family.flat, None
        if batch.rows:
            rows = Rows(*map(moved, (batch.rows.groups[0].keys, batch.rows.back, batch.rows.groups[0].real_keys)))
        places = attention.upload_layout(batch.layout, self.device) if batch.layout and is_flat else None
        # A recorded graph needs sizes that do not depend on the tokens.
        tables = [
            padded(table, len(batch.tokens) + 1) if isinstance(places, InSequences) else table for table in batch.tables
        ]
        positions = moved(batch.positions.astype(np.int64) + self.architecture.first_position)
        return Context(
            moved(batch.tokens.astype(np.int64)),
            positions,
            [upload(table, self.device, self.activation_dtype) for table in tables],
            places,
            rows,
            moved(batch.dropout_keys),
            moved(batch.is_long.astype(np.int64) if self.architecture.long_after else None),
            AfterCaches(decoding, positions) if decoding else None,
            tuple(map(moved, matches(batch.table_tokens, tokens))) if (tokens := self.trained.adapter.tokens) else (),
            None if batch.needed is None else moved(batch.needed.astype(np.int64)),
        )

    def hidden(self, context: Context, runner: BlockRunner | None = None, through: Any = None) -> Tensor:
        """The last hidden state of each distinct token. `through` is a model to call in the text model's place."""
        self.turn_to(context, runner)
        tables = list(context.tables)
        if (own := self.trained.token_rows(self.architecture.embedding)) is not None:
            tables[0] = tables[0].index_copy(
                0, context.trained_rows[0], own[context.trained_rows[1]].to(tables[0].dtype)
            )
        for name, table in zip(self._tables, tables):
            self.backbone.get_submodule(name).weight = table
        given: dict[str, Any] = {} if self.architecture.family.is_encoder else {"use_cache": False}
        rows = None if self.architecture.family.flat else context.rows
        if rows:
            given |= {"input_ids": context.tokens[rows.places]} | (
                {} if rows.real is None else {"attention_mask": rows.real}
            )
        elif self.architecture.family.flat:
            given |= {"input_ids": context.tokens[None], "position_ids": context.positions[None]}
        else:
            assert context.caches
            with attention.lean_kernels():
                return self._after_library_caches(context.caches.decoding)
        with attention.lean_kernels():
            states = (through or self.backbone)(**given)[0]
        return rows.distinct(states) if rows else states[0]

    def _run_block(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        context, is_flat = self.context_in_use, self.architecture.family.flat
        if index in self.call_check.unchecked:
            forward = partial(self.call_check.run, index, forward)
        if self.trained.parameters.whole[index]:
            forward = partial(self.trained.with_whole_tensors, index, forward)
        if is_flat:
            places = replace(context.caches, layer=index) if context.caches else context.places
            kwargs |= {"places": places, "settings": self._settings[index]}
        else:
            forward = partial(self._in_rows, forward)
        return self.runner(index, forward, (self.blocks[index], *args), kwargs)

    def _plainly(self, index: int, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.holding(index):
            return forward(*args, **kwargs)

    def _in_rows(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.call.rows, self.call.seen = self.context_in_use.rows, set()
        try:
            return forward(*args, **kwargs)
        finally:
            self.call.rows = None

    def _mix_rows(self, index: int, forward: Callable[..., Tensor], hidden_states: Tensor, **_: Any) -> Tensor:
        """A convolution or recurrence, in a block that otherwise sees the flat list."""
        rows, caches = self.context_in_use.rows, self.context_in_use.caches
        if caches:
            return self._mixers.mix(caches.decoding, index, forward, hidden_states)
        assert rows
        return rows.distinct(self._in_rows(forward, spread(hidden_states[0], rows.places)))[None]

    @cached_property
    def _mixers(self) -> Mixers:
        return Mixers(self.backbone.config)

    def _after_library_caches(self, decoding: Decoding) -> Tensor:
        def continued(cache: Cache, span: slice) -> Tensor:
            output = self.backbone(
                input_ids=self.context_in_use.tokens[None, span], use_cache=True, **cache.library or {}
            )
            # The model makes a cache of the kind that it needs.
            cache.library = dict([(name, output[name]) for name in CACHE_ARGUMENTS if name in output][:1])
            return output[0][0]

        passes = [partial(continued, *part) for part in decoding.parts()]
        # Streamed or trained weights are lent to one pass at a time.
        return torch.cat(
            [run() for run in passes]
            if self._load_spec.placed.streamed or self.trained.adapter.whole
            else self.call.shared.run(passes)
        )

    def _load_outside(self, layers: str) -> None:
        weights, root = self._load_spec.weights, self.architecture.root
        for name in self._tables:
            table = self.backbone.get_submodule(name)
            weights.require_shape(f"{root}.{name}.weight", table.weight.shape)
            del table.weight
            table.padding_idx = None
        wanted = {name for name in self.backbone.state_dict() if not name.startswith(f"{layers}.")}
        names = [name.removeprefix(f"{root}.") for name in weights.outside_blocks()]
        given = (
            (name, weights.weight(f"{root}.{name}"))
            for name in names
            if name.removesuffix(".weight") not in self._tables
        )
        library.fill(self.backbone, root, given, wanted, self._load_spec)

"""What macft's layers share while a block runs. It is bound for each call, so one compiled function serves many."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from macft.backends.decoding.shared_matmul import SharedProducts
from macft.backends.devices import Device

Arrays = dict[str, mx.array]


def spread(values: mx.array, places: mx.array) -> mx.array:
    """`values[places]`, whose backward pass adds in float32."""
    if values.dtype == mx.float32:
        return values[places]

    def gradient(given: mx.array, grad: mx.array, _: mx.array) -> mx.array:
        return mx.zeros(given.shape, mx.float32).at[places].add(grad.astype(mx.float32)).astype(given.dtype)

    gather = mx.custom_function(lambda given: given[places])
    gather.vjp(gradient)
    return gather(values)


def _with_known_output(function: Callable[..., mx.array], output: mx.array) -> Callable[..., mx.array]:
    """Has the function's gradient. Its forward product is never needed, so lazy evaluation never runs it."""

    def gradient(primals: mx.array | tuple[mx.array, ...], grad: mx.array, _: mx.array) -> list[mx.array]:
        return mx.vjp(function, [primals] if isinstance(primals, mx.array) else list(primals), [grad])[1]

    known = mx.custom_function(lambda *_: output)
    known.vjp(gradient)
    return known


@dataclass(frozen=True)
class Rows:
    places: mx.array
    """[rows, length]: each slot's flat token."""
    back: mx.array
    """Each flat token's slot."""

    def holds(self, x: mx.array) -> bool:
        return tuple(x.shape[:-1]) in (tuple(self.places.shape), (self.places.size,))

    def distinct(self, x: mx.array) -> mx.array:
        return x.reshape(self.places.size, -1)[self.back]

    def spread(self, values: mx.array) -> mx.array:
        return spread(values, self.places)


@dataclass
class Binding:
    layer: int = 0
    context: dict[str, Any] = field(default_factory=dict)
    """The micro-batch's arrays. Indices must be a compiled function's inputs, or they freeze."""
    trained: Arrays = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)
    known: Arrays = field(default_factory=dict)
    """Outputs from the forward pass, which the backward pass need not compute again."""
    outputs: Arrays = field(default_factory=dict)
    uses: Counter[str] = field(default_factory=Counter)
    rows: Rows | None = None
    """Set while the code that runs sees padded rows."""
    shared: Arrays = field(default_factory=dict)
    """Outputs of the layers that mlx-lm holds as two."""
    forward_only: bool = False
    """Whether no gradient will be taken through this call."""
    called: set[str] = field(default_factory=set)
    """Those of macft's replacements that the library's code has called."""

    def once(self, name: str, function: Callable[..., mx.array], *inputs: mx.array) -> mx.array:
        """The function's result, which is noted for the backward pass, or taken from the note."""
        key = self.next_key(name)
        compute = _with_known_output(function, self.known[key]) if key in self.known else function
        return self._note(name, compute(*inputs))

    def as_in_forward(self, name: str, indices: mx.array) -> mx.array:
        """They are evaluated already in the backward pass, so reading them there evaluates nothing else."""
        return self._note(name, self.known.get(self.next_key(name), indices))

    def next_key(self, name: str) -> str:
        return f"{name} {self.uses[name]}" if self.uses[name] else name

    def _note(self, name: str, output: mx.array) -> mx.array:
        self.outputs[self.next_key(name)] = output
        self.uses[name] += 1
        return output

    def only_where_needed(self, compute: Callable[..., mx.array], *inputs: Any) -> mx.array:
        """Of arrays over the distinct tokens. In the last block, tokens whose states are not needed get zeros."""
        if (needed := self.context.get("needed")) is None:
            return compute(*inputs)
        y = compute(*(None if values is None else values[needed] for values in inputs))
        return mx.zeros((len(inputs[0]), *y.shape[1:]), y.dtype).at[needed].add(y)

    @contextmanager
    def seeing(self, rows: Rows | None) -> Iterator[None]:
        before, self.rows = self.rows, rows
        try:
            yield
        finally:
            self.rows = before


@dataclass(eq=False)
class Call:
    device: Device
    dropout: float = 0.0
    binding: Binding = field(default_factory=Binding)
    keeps_attention: bool = False
    need_experts: Callable[[list[int]], None] | None = None
    """Set while a streamed block's experts are read only as they are chosen."""
    shared: SharedProducts = field(default_factory=lambda: SharedProducts(mx.concatenate))

    def shared_product(self, layer: object, compute: Callable[..., mx.array], *inputs: mx.array) -> mx.array:
        """Of each input's last axis. Other rows' passes run meanwhile, with bindings of their own."""
        binding = self.binding

        def bound(*joined: mx.array) -> mx.array:
            self.binding = binding
            return compute(*joined)

        y = self.shared.product(layer, bound, *(x.reshape(-1, x.shape[-1]) for x in inputs))
        self.binding = binding
        return y.reshape(*inputs[-1].shape[:-1], *y.shape[1:])

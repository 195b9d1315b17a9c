"""Finding and replacing what lies in an MLX module, which is a tree of dicts and lists."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from macft.backends.load_spec import LoadSpec
from macft.backends.mlx.arrays import upload
from macft.backends.refusals import report_unused
from macft.errors import MacftError
from macft.models.blocks import FLOAT32_TENSORS
from macft.models.weights.quantization import Weight, as_float32


class ItemRef(NamedTuple):
    """Refers to one item of a module, dict or list, so that it can be read or replaced."""

    container: Any
    key: str | int

    def get(self) -> Any:
        return self.container[self.key]

    def set(self, value: object) -> None:
        self.container[self.key] = value

    def delete(self) -> None:
        del self.container[self.key]


def find_item(module: nn.Module, path: str) -> ItemRef | None:
    """Returns a reference to the submodule or array at this dotted path, if there is one."""
    item = None
    for name in path.split("."):
        container = module if item is None else item.get()
        if isinstance(container, dict) and name in container:
            item = ItemRef(container, name)
        elif isinstance(container, list) and name.isdecimal() and int(name) < len(container):
            item = ItemRef(container, int(name))
        else:
            return None
    return item


def parameter_refs(module: nn.Module, prefix: str) -> dict[str, ItemRef]:
    """Returns references to the module's parameters, by their names with `prefix` before them."""
    refs = {}
    for name, _ in tree_flatten(module.parameters()):
        item = find_item(module, name)
        if item:
            refs[f"{prefix}.{name}"] = item
    return refs


def array_refs(container: dict | list) -> Iterator[ItemRef]:
    """Yields a reference to every array in the tree, those that are not parameters included."""
    items = container.items() if isinstance(container, dict) else enumerate(container)
    for key, value in items:
        if isinstance(value, mx.array):
            yield ItemRef(container, key)
        elif isinstance(value, dict | list):
            yield from array_refs(value)


def load_parameters(refs: dict[str, ItemRef], weights: Iterable[tuple[str, Weight]], load_spec: LoadSpec) -> None:
    """Fills the parameters of mlx-lm's own layers. `refs` go by mlx-lm's names, and `weights` by transformers'."""
    model_spec = load_spec.weights.spec
    model_name = load_spec.weights.name
    activation_dtype = getattr(mx, load_spec.device.activation_dtype)
    missing = dict(refs)
    unused = []

    for name, weight in weights:
        dtype = mx.float32 if name.endswith(FLOAT32_TENSORS) else activation_dtype
        for mlx_name, values in model_spec.mlx_layout.to_mlx(name, as_float32(weight)):
            if mlx_name not in missing:
                unused.append(name)
                continue
            parameter = missing.pop(mlx_name)
            shape = tuple(parameter.get().shape)
            if values.size == parameter.get().size == 1:  # The libraries give a scalar different shapes.
                values = values.reshape(shape)
            if values.shape != shape:
                raise MacftError(f"In {model_name}, {name} has shape {values.shape}, but its config says {shape}.")
            parameter.set(upload(values, dtype))
            mx.eval(parameter.get())

    if missing:
        first_missing = model_spec.mlx_layout.transformers_name(next(iter(missing)))
        raise MacftError(f"{model_name} lacks the tensor {first_missing}.")
    report_unused(model_spec, "MLX", unused)

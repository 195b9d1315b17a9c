"""The type of the `ctx` that torch gives to a custom autograd function."""

from typing import Any, Protocol

from torch import Tensor


class AutogradContext(Protocol):
    """Carries tensors, and any other attribute, from `forward` to `backward`. torch's own class declares neither."""

    saved_tensors: tuple[Any, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None: ...

"""RMS norm and rope in fewer passes over memory, for float32 on a CPU.

Each takes the place of the library's only where it gives the same result on a probe, so no family need be named.
"""

import inspect
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from macft.backends.rebinding import with_globals

_ROPE = "apply_rotary_pos_emb"
# They rename old arguments, and swap in kernels from the Hub. Neither happens here.
_IDLE_WRAPPERS = re.compile(r"transformers\.utils\.deprecation|kernels\.")


def _scales(x: Tensor, eps: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(eps, norms, norms, value=1 / x.shape[-1]).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, scales := _scales(x, eps))
        return (x * scales).mul_(weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scales = ctx.saved_tensors
        dx = dy * weight
        along = torch.linalg.vecdot(dx, x)[..., None] * scales.square()
        return dx.addcmul_(x, along, value=-1 / x.shape[-1]).mul_(scales), None, None


def _rms_norm(module: Any, x: Tensor) -> Tensor:
    weight, eps = module.weight, module.eps_tensor
    return _RmsNorm.apply(x, weight, eps) if x.requires_grad else (x * _scales(x, eps)).mul_(weight)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    """`sin` has one value for each pair of features."""
    y = x * cos
    (first, second), (own_first, own_second) = x.chunk(2, -1), y.chunk(2, -1)
    own_first.addcmul_(second, sin, value=-sign)
    own_second.addcmul_(first, sin, value=sign)
    return y


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turned(dy, cos, sin, -1), None, None


def _rope(original: Callable[..., Any], *given: Tensor, **more: Any) -> tuple[Tensor, ...]:
    if more or len(given) != 4 or given[0].shape[-1] != given[2].shape[-1]:
        return original(*given, **more)
    cos, sin = given[2].unsqueeze(1), given[3][:, None, :, : given[3].shape[-1] // 2]
    return tuple(_Rope.apply(x, cos, sin) if x.requires_grad else _turned(x, cos, sin, 1) for x in given[:2])


def fuse(block: nn.Module) -> None:
    """Not for a block whose own weights are trained."""
    for module in block.modules():
        kind: Any = type(module)
        module.__class__ = _with_forward(kind, _rms_norm) if _is_plain_norm(module) else _with_fused_rope(kind)


@cache
def _with_forward(kind: Any, fused: Callable[..., Any]) -> Any:
    """One class for all blocks, so that one compiled function serves them. The compiler fuses by itself."""
    original = kind.forward

    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        return (original if torch.compiler.is_compiling() else fused)(module, *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": __name__})


@cache
def _with_fused_rope(kind: Any) -> Any:
    forward = inspect.unwrap(kind.forward, stop=lambda own: not _IDLE_WRAPPERS.match(own.__globals__["__name__"]))
    if _ROPE not in forward.__code__.co_names or not _is_plain_rope(original := forward.__globals__[_ROPE]):
        return kind
    return _with_forward(kind, with_globals(forward, {_ROPE: partial(_rope, original)}))


def _is_plain_norm(module: Any) -> bool:
    eps, weight = getattr(module, "variance_epsilon", None), getattr(module, "weight", None)
    if not type(module).__name__.endswith("RMSNorm") or eps is None or weight is None:
        return False
    module.eps_tensor = weight.new_tensor(eps)
    x = _probe(3, len(weight)) * weight.new_tensor([[1.0], [30.0], [eps**0.5]])
    return module.forward.__code__.co_argcount == 2 and torch.allclose(_rms_norm(module, x), module(x), 1e-5, 1e-6)


def _is_plain_rope(original: Any) -> bool:
    turns = _probe(1, 3, 4).repeat(1, 1, 2)
    given = _probe(1, 2, 3, 8), _probe(1, 1, 3, 8), turns.cos(), turns.sin()
    try:
        theirs = original(*given)
    except (RuntimeError, TypeError):  # It takes other shapes or arguments.
        return False
    return isinstance(theirs, tuple) and all(map(partial(torch.allclose, atol=1e-6), theirs, _rope(original, *given)))


def _probe(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)

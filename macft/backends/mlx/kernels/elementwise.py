"""Making an element-wise function's backward pass one compiled kernel for each input."""

from collections.abc import Callable

import mlx.core as mx


def with_fused_gradients(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """Returns the element-wise `function` of several arrays, with each gradient computed from the inputs alone.

    `mx.compile` writes to memory any result that two kernels read, such as SwiGLU's sigmoid. Computing it again in
    each is cheaper, but only within a compiled function.
    """

    def gradient(inputs: tuple[mx.array, ...], grad: mx.array, _output: mx.array) -> list[mx.array]:
        grads = []
        for position in range(len(inputs)):
            # These are the same arrays under new identities, so that `mx.compile` finds nothing to share.
            aliases = mx.depends(list(inputs), grad)
            _, all_grads = mx.vjp(function, aliases, [grad])
            grads.append(all_grads[position])
        return grads

    wrapped = mx.custom_function(function)
    wrapped.vjp(gradient)
    return wrapped

"""LoRA's two products, with the scale and the additions in the matmuls' own kernels.

Each has its gradient written out. MLX's own would apply the scale in a kernel of its own, add the input's gradients in
another, and return the matrices' gradients transposed, to be copied.
"""

import mlx.core as mx


def lora_down(x: mx.array, lora_a: mx.array, scale: float, saved: mx.array | None = None) -> tuple[mx.array, mx.array]:
    """Returns `x` itself, and `scale * x @ lora_a.T`. The backward pass gives the latter back as `saved`.

    Multiply the frozen matrices by the `x` that is returned. Their gradient then arrives here, where the matmul that
    computes LoRA's gradient adds it.

    x: (tokens, in_features).
    lora_a: (rank, in_features).
    """

    def forward(x: mx.array, lora_a: mx.array) -> tuple[mx.array, mx.array]:
        if saved is not None:
            return x, saved
        return x, _scaled_matmul(x, lora_a.T, scale)

    def gradient(
        primals: tuple[mx.array, mx.array], grads: tuple[mx.array, mx.array], _outputs: object
    ) -> tuple[mx.array, mx.array]:
        x, lora_a = primals
        frozen_grad, low_rank_grad = grads
        x_grad = mx.addmm(frozen_grad, low_rank_grad, lora_a, alpha=scale)
        return x_grad, _scaled_matmul(low_rank_grad.T, x, scale)

    function = mx.custom_function(forward)
    function.vjp(gradient)
    return function(x, lora_a)


@mx.custom_function
def add_lora_up(y: mx.array, low_rank: mx.array, lora_b: mx.array) -> mx.array:
    """Returns `y + low_rank @ lora_b.T`.

    y: (tokens, out_features).
    low_rank: (tokens, rank).
    lora_b: (out_features, rank).
    """
    return mx.addmm(y, low_rank, lora_b.T)


@add_lora_up.vjp
def _add_lora_up_vjp(
    primals: tuple[mx.array, mx.array, mx.array], grad: mx.array, _output: mx.array
) -> tuple[mx.array, mx.array, mx.array]:
    _, low_rank, lora_b = primals
    return grad, grad @ lora_b, grad.T @ low_rank


def _scaled_matmul(a: mx.array, b: mx.array, scale: float) -> mx.array:
    return mx.addmm(mx.array(0, a.dtype), a, b, alpha=scale)

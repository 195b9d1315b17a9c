"""Metal, simulated on MLX's Linux build.

Metal is reported as available, and the GPU's stream runs on the CPU, so the arithmetic is real MLX's. Where Metal is
known to round otherwise, to refuse, or to give a wrong result, the simulation does so too.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps

import mlx.core as mx

GIB = 1 << 30
LARGE_MATRIX_WORDS = 10_000
FULL_KERNEL_HEAD_DIMS = (64, 72, 80, 96, 128, 192, 256)
VECTOR_KERNEL_HEAD_DIMS = (64, 96, 128, 192, 256)


@dataclass(frozen=True)
class AttentionCall:
    is_fused: bool
    """If not, the whole score matrix is built."""
    has_gradient: bool
    dtype: mx.Dtype
    queries: int


@dataclass
class Metal:
    """A 16 GB Mac. On an M5, float32 is multiplied as TF32 unless that is turned off."""

    chip: str = "M2"
    compiles: bool = True
    """Whether the GPU's compiled functions are compiled for the CPU, which takes a run of g++ for each kernel."""
    working_set: int = 32 * GIB // 3
    wired_limit: int = 0
    attention_calls: list[AttentionCall] = field(default_factory=list)
    kernel_calls: list[str] = field(default_factory=list)
    _devices: list = field(default_factory=lambda: [mx.gpu])
    _gradient_depth: int = 0

    def install(self, patch):
        """`patch` is `setattr`, or a test's way to do that for a while."""
        patch(mx.metal, "is_available", lambda: True)
        patch(mx, "default_device", lambda: self._devices[-1])
        patch(mx, "device_info", self._device_info)
        patch(mx, "set_wired_limit", self._set_wired_limit)
        patch(mx.fast, "metal_kernel", _unknown_kernel)
        wrappers = [
            (mx, "stream", self._stream),
            (mx, "new_thread_local_stream", lambda real, _: real(mx.cpu)),
            (mx, "compile", self._compile),
            (mx, "vjp", self._vjp),
            (mx, "gather_mm", self._gather_mm),
            (mx, "quantized_matmul", self._quantized_matmul),
            (mx.fast, "scaled_dot_product_attention", self._attention),
        ]
        for owner, name, wrapper in wrappers:
            patch(owner, name, partial(wrapper, getattr(owner, name)))
        if self.chip == "M5":
            matmul = mx.array.__matmul__
            patch(mx.array, "__matmul__", lambda a, b: matmul(self._tf32(a), self._tf32(b)))

        from mlx_lm.models import gated_delta, ssm

        patch(gated_delta, "gated_delta_kernel", self._kernel("gated_delta", gated_delta.gated_delta_ops))
        patch(ssm, "ssm_update_kernel", self._kernel("ssm", partial(_ssm_kernel, ssm.ssm_attn)))
        return self

    @property
    def _is_on_gpu(self):
        return self._devices[-1] == mx.gpu

    def _device_info(self, device=None):
        return {
            "device_name": f"Apple {self.chip} (simulated)",
            "memory_size": 16 * GIB,
            "max_recommended_working_set_size": self.working_set,
            "max_buffer_length": 8 * GIB,
            "resource_limit": 499_000,
        }

    def _set_wired_limit(self, limit):
        if limit > self.working_set:
            raise ValueError("[metal::set_wired_limit] The limit is larger than the maximum working set size.")
        before, self.wired_limit = self.wired_limit, limit
        return before

    @contextmanager
    def _stream(self, real, device):
        self._devices.append(device)
        try:
            with real(mx.cpu):
                yield
        finally:
            self._devices.pop()

    def _compile(self, real, function, *args, **kwargs):
        """Metal compiles its own kernels. Only what is compiled for a Mac's CPU needs g++."""
        compiled = real(function, *args, **kwargs)

        @wraps(function)
        def run(*arrays, **options):
            return (function if self._is_on_gpu and not self.compiles else compiled)(*arrays, **options)

        return run

    def _vjp(self, real, *args, **kwargs):
        self._gradient_depth += 1
        try:
            return real(*args, **kwargs)
        finally:
            self._gradient_depth -= 1

    def _tf32(self, x):
        if self.chip != "M5" or not self._is_on_gpu or x.dtype != mx.float32 or not mx.config.get("MLX_ENABLE_TF32", 1):
            return x
        truncated = (mx.stop_gradient(x).view(mx.uint32) >> 13 << 13).view(mx.float32)
        return x + mx.stop_gradient(truncated - x)

    def _quantized_matmul(self, real, x, weight, *scales, transpose=True, **packing):
        """For a real model's matrices, the CPU's kernel is 25 times slower than unpacking them first."""
        if weight.size < LARGE_MATRIX_WORDS:
            return real(self._tf32(x), weight, *scales, transpose=transpose, **packing)
        dense = mx.dequantize(weight, *scales, **packing).astype(mx.float32)
        return (x.astype(mx.float32) @ (dense.T if transpose else dense)).astype(x.dtype)

    def _gather_mm(self, real, a, b, **routing):
        """Unlike the CPU, Metal has kernels for half precision. Those for sorted indices take a flat list."""
        if not self._is_on_gpu:
            return real(a, b, **routing)
        assert not routing.get("sorted_indices") or routing["rhs_indices"].ndim == 1
        return real(a.astype(mx.float32), b.astype(mx.float32), **routing).astype(mx.result_type(a, b))

    def _attention(self, real, q, k, v, *, scale, mask=None, sinks=None, force_fused=False):
        if not self._is_on_gpu:
            return real(q, k, v, scale=scale, mask=mask, sinks=sinks, force_fused=force_fused)
        dtype, has_gradient = mx.result_type(q, k, v), self._gradient_depth > 0
        is_fused = _is_fused(q, k, v, mask, sinks, has_gradient, force_fused)
        self.attention_calls.append(AttentionCall(is_fused, has_gradient, dtype, q.shape[2]))
        if force_fused and not is_fused:
            raise ValueError("[scaled_dot_product_attention] force_fused=True but no fused kernel is available.")
        if not is_fused:  # The same plain operations as on a CPU, in the inputs' dtype.
            return real(self._tf32(q), self._tf32(k), v, scale=scale, mask=mask, sinks=sinks)
        if dtype == mx.float32 and q.shape[3] == 192 and q.shape[2] > 8:
            raise RuntimeError("[metal::Device] Unable to load kernel: its threadgroup memory exceeds 32768 bytes.")
        q, k, v = (self._tf32(x).astype(mx.float32) for x in (q, k, v))
        if has_gradient:
            return _with_metals_backward_pass(q, k, v, scale, mask == "causal", dtype).astype(dtype)
        return real(q, k, v, scale=scale, mask=mask, sinks=sinks).astype(dtype)

    def _kernel(self, name, function):
        """As one from `mx.fast.metal_kernel`, it has no backward pass."""

        def run(*args):
            self.kernel_calls.append(name)
            if self._gradient_depth:
                raise ValueError("[Primitive::vjp] Not implemented for CustomKernel.")
            return function(*args)

        return run


def _is_fused(q, k, v, mask, sinks, has_gradient, force_fused):
    _, heads, queries, head_dim = q.shape
    if v.shape[3] != head_dim:
        return False
    if queries <= 8:
        return not has_gradient and head_dim in VECTOR_KERNEL_HEAD_DIMS and queries * heads // k.shape[1] <= 32
    if head_dim not in FULL_KERNEL_HEAD_DIMS:
        return False
    if has_gradient:
        return not isinstance(mask, mx.array) and sinks is None
    is_long_and_causal = isinstance(mask, str) and queries == k.shape[2] >= 2048 and q.dtype != mx.float32
    return force_fused or head_dim < 192 or (head_dim == 256 and is_long_and_causal)


def _with_metals_backward_pass(q, k, v, scale, is_causal, dtype):
    """It stores q·k in the inputs' dtype, and takes off the forward pass's float32 logsumexp."""
    k, v = (mx.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    last_key = mx.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] if is_causal else k.shape[2]
    is_visible = mx.arange(k.shape[2]) <= last_key

    def stored(x):
        return x.astype(dtype).astype(mx.float32)

    def scaled(products):
        return mx.where(is_visible, products * scale, -mx.inf)

    @mx.custom_function
    def attend(q, k, v):
        return mx.softmax(scaled(q @ k.swapaxes(2, 3)), axis=-1) @ v

    @attend.vjp
    def _(inputs, grad, output):
        q, k, v = inputs
        products = q @ k.swapaxes(2, 3)
        weights = mx.exp(scaled(stored(products)) - mx.logsumexp(scaled(products), axis=-1, keepdims=True))
        weights_grad = stored(grad @ v.swapaxes(2, 3))
        scores_grad = stored(weights * (weights_grad - (grad * stored(output)).sum(-1, keepdims=True)) * scale)
        return scores_grad @ k, scores_grad.swapaxes(2, 3) @ q, stored(weights).swapaxes(2, 3) @ grad

    return attend(q, k, v)


def _ssm_kernel(plain, x, a_log, b, c, *rest):
    """Each of 32 threads takes `state_size // 32` features. Any others are never read."""
    is_read = mx.arange(b.shape[-1]) < b.shape[-1] // 32 * 32
    return plain(x, a_log, b, c * is_read, *rest)


def _unknown_kernel(name, *_, **__):
    def run(**_):
        raise RuntimeError(f"The simulated Mac has no stand-in for the Metal kernel {name}.")

    return run

"""Small inputs for each operation, with the results that NumPy computes from them in float64.

Every input is a value that the device's dtype holds exactly, so any difference comes from the operation itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from macft.adapters.adapter import Tensors
from macft.backends.decoding.kv_cache import ArrayOps, DecodeBatch, KVCache, SlottedKVCache
from macft.backends.optimizer import ADAM_BETAS, ADAM_EPSILON, FlatAdamW, OptimizerStep, ParameterLayout
from macft.data.batching.padding import round_up
from macft.data.batching.prefix_tree import PrefixTree, TokenSequence, build_prefix_tree
from macft.models.weights.quantization import GROUP_SIZE, Quantized, dequantize
from macft.models.weights.tensor_files import FLOATS

Arrays = list[np.ndarray]
NUM_HEADS = 4
NUM_KEY_VALUE_HEADS = 2
_LORA_RANK = 8
_LARGE_VOCAB_SIZE = 10_000
# As large as keeps float32's own rounding of the scores well within each tolerance.
_LARGE_QUERY = {"float32": 32, "float16": 2048, "bfloat16": 8192}
# For each format of small floats: its group size, and three of its scales that stand for powers of two.
_FLOAT_FORMATS = {
    "mxfp4": (32, np.array([122, 123, 124], np.uint8)),
    "nvfp4": (16, np.array([16, 24, 32], np.uint8)),
    "mxfp8": (32, np.array([117, 118, 119], np.uint8)),
    "fp8": (64, np.exp2([-10, -9, -8], dtype=np.float32)),
}
_LOWEST_BIT_OF_EACH_BYTE = np.uint32(0x01010101)
# In half precision, three to four times what correct kernels give. In float32, a tenth of what TF32 would give.
OPERATION_TOLERANCES = {"float32": 3e-5, "float16": 4e-3, "bfloat16": 0.03}


class RandomInputs:
    """A seeded source of values that `dtype` holds exactly."""

    def __init__(self, dtype: str) -> None:
        self.rng = np.random.default_rng(0)
        self.dtype = dtype

    def normal(self, *shape: int, std: float = 1.0) -> np.ndarray:
        return self.rng.normal(0, std, shape).astype(FLOATS[self.dtype]).astype(np.float32)

    def quantized(self, out_features: int, in_features: int, bits: int, mode: str = "affine") -> Quantized:
        """Returns a matrix whose scales are powers of two, so that it dequantizes exactly."""
        words = self.rng.integers(0, 1 << 32, (out_features, in_features * bits // 32), np.uint32)
        if mode in _FLOAT_FORMATS:
            if bits == 8:  # An 8-bit code whose low seven bits are all set is NaN.
                words &= ~_LOWEST_BIT_OF_EACH_BYTE
            group_size, scale_choices = _FLOAT_FORMATS[mode]
            picks = self.rng.integers(0, len(scale_choices), (out_features, in_features // group_size), np.uint8)
            return Quantized(words, scale_choices[picks], None, bits, mode)
        levels = 1 << bits
        factors = self.rng.choice(np.array([1, -1, 0.5], np.float32), (out_features, in_features // GROUP_SIZE))
        scales = factors / (4 * levels)
        biases = -scales * (levels // 2)
        return Quantized(words, scales, biases, bits)

    def with_row_scales(self, weight: Quantized) -> Quantized:
        """Adds NVFP4's second scale, which is a power of two as well."""
        row_scales = self.rng.choice(np.array([0.5, 1, 2], np.float32), (weight.shape[0], 1))
        return replace(weight, row_scales=row_scales)


@dataclass(frozen=True)
class MatmulCase:
    """y = x @ W.T + scale * x @ A.T @ B.T"""

    weight: Quantized
    """(out_features, in_features)"""
    x: np.ndarray
    """(tokens, in_features)"""
    a: np.ndarray
    """(rank, in_features)"""
    b: np.ndarray
    """(out_features, rank)"""
    grad: np.ndarray
    """The gradient w.r.t. y: (tokens, out_features)"""
    scale: float = 2.0

    def expected(self) -> Arrays:
        """Returns y, and the gradients w.r.t. x, A and B."""
        x = self.x.astype(float)
        grad = self.grad.astype(float)
        weight = dequantize(self.weight)
        low_rank = self.scale * x @ self.a.T
        low_rank_grad = self.scale * grad @ self.b

        y = x @ weight.T + low_rank @ self.b.T
        x_grad = grad @ weight + low_rank_grad @ self.a
        a_grad = low_rank_grad.T @ x
        b_grad = grad.T @ low_rank
        return [y, x_grad, a_grad, b_grad]


def matmul_case(inputs: RandomInputs, weight: Quantized, x: np.ndarray, b_std: float = 0.1) -> MatmulCase:
    tokens, in_features = x.shape
    out_features = weight.shape[0]
    a = inputs.normal(_LORA_RANK, in_features, std=0.1)
    b = inputs.normal(out_features, _LORA_RANK, std=b_std)
    return MatmulCase(weight, x, a, b, grad=inputs.normal(tokens, out_features))


def small_update_case(inputs: RandomInputs) -> MatmulCase:
    """With W = [V, V] and x = [e, -e], W's part of y cancels exactly.

    What is left is a LoRA update so small that it would be lost if a kernel added it to the weight in half precision.
    """
    repeated = inputs.quantized(72, 64, 4).mapped(lambda part: np.tile(part, 2))
    one_hot = np.eye(64, dtype=np.float32)[:40]
    return matmul_case(inputs, repeated, np.hstack([one_hot, -one_hot]), b_std=5e-4)


def matmul_cases(inputs: RandomInputs, *, every_format: bool = False) -> list[MatmulCase]:
    """`every_format` adds the 8-bit floats and NVFP4's second scale, for a kernel that reads those too."""
    case = partial(matmul_case, inputs)
    cases = []
    # A GPU has different kernels for one token, for a few and for many.
    for tokens, bits in ((1, 4), (5, 8), (70, 4)):
        cases.append(case(inputs.quantized(72, 192, bits), inputs.normal(tokens, 192)))
    for bits in (2, 3, 5, 6):
        cases.append(case(inputs.quantized(64, 128, bits), inputs.normal(40, 128)))
    for mode in ("mxfp4", "nvfp4"):
        cases.append(case(inputs.quantized(64, 128, 4, mode), inputs.normal(40, 128)))
    cases.append(small_update_case(inputs))
    if every_format:
        for mode in ("mxfp8", "fp8"):
            cases.append(case(inputs.quantized(64, 128, 8, mode), inputs.normal(40, 128)))
        cases.append(case(inputs.with_row_scales(inputs.quantized(64, 128, 4, "nvfp4")), inputs.normal(40, 128)))
    return cases


@dataclass(frozen=True)
class AttentionCase:
    """Grouped-query attention over the distinct tokens of some rows. The arrays end in padding."""

    prefix_tree: PrefixTree
    q: np.ndarray
    """(tokens, NUM_HEADS, head_dim)"""
    k: np.ndarray
    """(tokens, NUM_KEY_VALUE_HEADS, head_dim)"""
    v: np.ndarray
    grad: np.ndarray
    """The gradient w.r.t. the output, shaped like q."""
    causal: bool
    window: int | None
    cap: float | None
    """The soft cap on the scores."""

    @property
    def head_dim(self) -> int:
        return self.q.shape[2]

    @property
    def scale(self) -> float:
        return float(self.head_dim**-0.5)

    def expected(self) -> Arrays:
        """Returns the output, and the gradients w.r.t. q, k and v, without the padding."""
        count = self.prefix_tree.token_count
        repeats = NUM_HEADS // NUM_KEY_VALUE_HEADS

        def heads_first(values: np.ndarray) -> np.ndarray:
            return values[:count].swapaxes(0, 1).astype(float)

        def sum_over_repeats(values: np.ndarray) -> np.ndarray:
            return values.reshape(NUM_KEY_VALUE_HEADS, repeats, count, self.head_dim).sum(axis=1)

        q = heads_first(self.q)
        k = heads_first(np.repeat(self.k, repeats, axis=1))
        v = heads_first(np.repeat(self.v, repeats, axis=1))
        grad = heads_first(self.grad)

        scores = q @ k.swapaxes(1, 2) * self.scale
        if self.cap:
            scores = np.tanh(scores / self.cap) * self.cap
        weights = np.exp(_log_softmax(np.where(self._mask(), scores, -np.inf)))
        output = weights @ v

        weights_grad = grad @ v.swapaxes(1, 2)
        scores_grad = weights * (weights_grad - (grad * output).sum(axis=2, keepdims=True)) * self.scale
        if self.cap:
            scores_grad *= 1 - np.square(scores / self.cap)
        q_grad = scores_grad @ k
        k_grad = sum_over_repeats(scores_grad.swapaxes(1, 2) @ q)
        v_grad = sum_over_repeats(weights.swapaxes(1, 2) @ grad)
        return [values.swapaxes(0, 1) for values in (output, q_grad, k_grad, v_grad)]

    def _mask(self) -> np.ndarray:
        """Returns which distinct token attends to which: (tokens, tokens)."""
        count = self.prefix_tree.token_count
        mask = np.zeros((count, count), bool)
        for token_indices in self.prefix_tree.flat_indices:
            positions = np.arange(len(token_indices))
            distance = positions[:, None] - positions
            is_before = (distance >= 0) & (distance < (self.window or count))
            mask[np.ix_(token_indices, token_indices)] = is_before if self.causal else True
        return mask


def attention_cases(inputs: RandomInputs, *, with_cap: bool) -> list[AttentionCase]:
    """The first case is a single sequence, which is also decoded over a KV cache."""

    def case(
        lengths: list[int],
        shared_prefix: int = 0,
        head_dim: int = 64,
        causal: bool = True,
        window: int | None = None,
        cap: float | None = None,
    ) -> AttentionCase:
        sequences = []
        for number, length in enumerate(lengths, start=1):
            token_ids = np.where(np.arange(length) < shared_prefix, 0, number)
            sequences.append(TokenSequence(token_ids, np.zeros(1, int)))
        prefix_tree = build_prefix_tree(sequences, share=True)
        tokens = round_up(prefix_tree.token_count, 16, 16)
        q = inputs.normal(tokens, NUM_HEADS, head_dim)
        k = inputs.normal(tokens, NUM_KEY_VALUE_HEADS, head_dim)
        v = inputs.normal(tokens, NUM_KEY_VALUE_HEADS, head_dim)
        grad = inputs.normal(tokens, NUM_HEADS, head_dim)
        grad[prefix_tree.token_count :] = 0
        return AttentionCase(prefix_tree, q, k, v, grad, causal, window, cap)

    cases = [
        case([48]),
        case([40, 27], head_dim=128),
        case([80, 75, 70], shared_prefix=66),
        case([40, 27], shared_prefix=5, window=12),
        case([30, 17], causal=False),
        case([24], head_dim=256),
        _with_large_scores(case([40, 27]), _LARGE_QUERY[inputs.dtype]),
    ]
    if with_cap:
        cases.append(case([30, 17], cap=2.0))
    return cases


def _with_large_scores(case: AttentionCase, large: float) -> AttentionCase:
    """Adds a large constant to every score, as Qwen2's biases do. A kernel that rounds scores loses their differences.

    The large factor is in the queries. In the keys, it would magnify the rounding that even FlashAttention has.
    """
    case.q[..., 0] = large
    case.k[..., 0] = 4
    return case


def decode_in_parts(length: int, ops: ArrayOps, attend: Callable[[DecodeBatch, np.ndarray], np.ndarray]) -> np.ndarray:
    """Computes one sequence's attention in each way that generation does, and puts the outputs back in order.

    Two rows, which are both prefixes of the sequence, do the work. `attend` takes the positions of the new tokens.
    """
    long_row = KVCache()
    short_row = KVCache()
    # Chunked prefill: both rows together, and then the rest of the long one.
    prefill = attend(DecodeBatch([(long_row, 30), (short_row, 7)]), np.r_[:30, :7])
    second_chunk = attend(DecodeBatch([(long_row, length - 31)]), np.r_[30 : length - 1])

    # One batched decoding step.
    slots = SlottedKVCache()
    slots.refill([short_row, long_row], (3, length + 5), ops)
    slots.lengths = [7, length - 1]
    batched = attend(DecodeBatch([], slots), np.array(slots.lengths))

    # The short row goes on alone, with two speculated tokens and then with none.
    slots.lengths = [8]
    speculative = attend(DecodeBatch([], slots, 2), np.r_[8:11])
    slots.lengths = [11]
    single = attend(DecodeBatch([], slots), np.r_[11:12])

    from_short_row = [prefill[30:], batched[:1], speculative, single]
    from_long_row = [prefill[12:30], second_chunk, batched[1:]]
    return np.concatenate(from_short_row + from_long_row)


@dataclass(frozen=True)
class LossCase:
    hidden: np.ndarray
    """(positions, hidden_size)"""
    head: np.ndarray
    """The lm_head: (vocab_size, hidden_size)"""
    targets: np.ndarray
    """(positions,)"""
    cap: float | None
    """The soft cap on the logits."""

    def expected(self) -> Arrays:
        """Returns each target's log-probability, and its gradient w.r.t. its hidden state."""
        logits = self.hidden.astype(float) @ self.head.T
        if self.cap:
            logits = np.tanh(logits / self.cap) * self.cap
        log_probs = _log_softmax(logits)
        one_hot = self.targets[:, None] == np.arange(len(self.head))
        logits_grad = one_hot - np.exp(log_probs)
        if self.cap:
            logits_grad *= 1 - np.square(logits / self.cap)
        target_log_probs = (one_hot * log_probs).sum(axis=1, keepdims=True)
        return [target_log_probs, logits_grad @ self.head]


def loss_cases(inputs: RandomInputs, *, with_large_vocab: bool = False) -> list[LossCase]:
    """`with_large_vocab` adds a case that a kernel cannot read in one step, as it cannot any real vocabulary."""
    cases = []
    for cap in (None, 4.0):
        hidden = inputs.normal(24, 64)
        head = inputs.normal(300, 64, std=0.2)
        targets = inputs.rng.integers(0, len(head), len(hidden), np.int32)
        cases.append(LossCase(hidden, head, targets, cap))
    if with_large_vocab:
        hidden = inputs.normal(24, 64)
        head = inputs.normal(_LARGE_VOCAB_SIZE, 64, std=0.2)
        targets = np.linspace(0, _LARGE_VOCAB_SIZE - 1, len(hidden), dtype=np.int32)
        cases.append(LossCase(hidden, head, targets, cap=None))
    return cases


@dataclass(frozen=True)
class OptimizerCase:
    """Some AdamW steps, each with its own gradient."""

    layout: ParameterLayout
    weights: Tensors
    steps: list[tuple[OptimizerStep, Tensors]]

    def run(self, optimizer: FlatAdamW) -> tuple[Tensors, float]:
        """Takes the steps with a backend's optimizer. Returns the weights after them, and the last gradient's norm."""
        for step, grads in self.steps:
            optimizer.load_state_dict("gradient", grads)
            norm = optimizer.gradient_norm()
            optimizer.step(step)
        return optimizer.state_dict("weights", copy=True), norm

    def expected_change(self, name: str) -> np.ndarray:
        """Returns what the steps add to one tensor."""
        beta1, beta2 = ADAM_BETAS
        weight = self.weights[name].astype(float)
        exp_avg = np.zeros_like(weight)
        exp_avg_sq = np.zeros_like(weight)
        for step, grads in self.steps:
            grad = grads[name].astype(float) * step.gradient_factor
            exp_avg = beta1 * exp_avg + (1 - beta1) * grad
            exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad**2
            mean = exp_avg / (1 - beta1**step.number)
            variance = exp_avg_sq / (1 - beta2**step.number)
            weight -= step.learning_rate * (step.weight_decay * weight + mean / (np.sqrt(variance) + ADAM_EPSILON))
        return weight - self.weights[name]

    def expected_norm(self) -> float:
        """Returns the norm of the last gradient."""
        _, grads = self.steps[-1]
        flat = np.concatenate([grad.ravel() for grad in grads.values()])
        return float(np.linalg.norm(flat.astype(float)))


def relative_error(actual: Arrays, expected: Arrays) -> float:
    """Returns the worst row's error, so that one wrong row cannot hide in a mean.

    Each row's error is relative to its own norm, or to the typical row's if that is larger.
    """
    worst_errors = []
    for actual_array, expected_array in zip(actual, expected, strict=True):
        rows = len(expected_array)
        difference = actual_array[:rows] - expected_array
        errors = np.linalg.norm(difference.reshape(rows, -1), axis=1)
        norms = np.linalg.norm(expected_array.reshape(rows, -1), axis=1)
        typical_norm = np.sqrt(np.mean(norms**2))
        worst_errors.append(np.max(errors / np.maximum(norms, typical_norm)))
    return float(np.max(worst_errors))


def _log_softmax(values: np.ndarray) -> np.ndarray:
    from scipy.special import log_softmax  # It is slow to import, and a device that has passed needs no check.

    return log_softmax(values, axis=-1)

"""Small inputs for each operation, with what NumPy makes of them. A backend's `checks.py` runs the same on its device.

Every input is a value that the device's float type holds exactly, so a gap is the operation's own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from macft.backends.decoding.caches import ArrayOps, Cache, Decoding, Slots
from macft.backends.model_runner import ADAM_BETAS, ADAM_EPSILON, Update
from macft.data.batching.packing import Packed, TokenSequence, pack, round_up
from macft.models.weights.quantization import GROUP_SIZE, Quantized, dequantize
from macft.models.weights.tensor_files import FLOATS

Arrays = list[np.ndarray]
HEADS, KEY_HEADS = 4, 2
# As large as keeps float32's own rounding of the scores well within each tolerance.
_LARGE_QUERY = {"float32": 32, "float16": 2048, "bfloat16": 8192}


class Draw:
    def __init__(self, dtype: str) -> None:
        self.random = np.random.default_rng(0)
        self.dtype = dtype

    def normal(self, *shape: int, spread: float = 1.0) -> np.ndarray:
        return self.random.normal(0, spread, shape).astype(FLOATS[self.dtype]).astype(np.float32)

    def quantized(self, outputs: int, inputs: int, bits: int, mode: str = "affine") -> Quantized:
        """Its scales are powers of two, so that it unpacks exactly."""
        words = self.random.integers(0, 1 << 32, (outputs, inputs * bits // 32), np.uint32)
        if mode != "affine":
            group, middle, step = (32, 122, 1) if mode == "mxfp4" else (16, 16, 8)
            scales = middle + step * self.random.integers(0, 3, (outputs, inputs // group), np.uint8)
            return Quantized(words, scales, None, bits, mode)
        scales = self.random.choice(np.array([1, -1, 0.5], np.float32), (outputs, inputs // GROUP_SIZE)) / (4 << bits)
        return Quantized(words, scales, -scales * (1 << bits - 1), bits)


@dataclass(frozen=True)
class Product:
    """y = x @ W.T + scale * x @ A.T @ B.T, and the gradients by x, A and B."""

    weight: Quantized
    x: np.ndarray
    a: np.ndarray
    b: np.ndarray
    grad: np.ndarray
    scale: float = 2.0

    def expected(self) -> Arrays:
        x, grad, weight = self.x.astype(float), self.grad.astype(float), dequantize(self.weight)
        low, low_grad = self.scale * x @ self.a.T, self.scale * grad @ self.b
        return [x @ weight.T + low @ self.b.T, grad @ weight + low_grad @ self.a, low_grad.T @ x, grad.T @ low]


def products(draw: Draw) -> list[Product]:
    """A GPU has other kernels for one row, for a few and for many."""

    def product(weight: Quantized, x: np.ndarray, update: float) -> Product:
        a, b = draw.normal(8, x.shape[1], spread=0.1), draw.normal(weight.shape[0], 8, spread=update)
        return Product(weight, x, a, b, draw.normal(len(x), weight.shape[0]))

    cases = [
        product(draw.quantized(72, 192, bits), draw.normal(rows, 192), 0.1) for rows, bits in ((1, 4), (5, 8), (70, 4))
    ]
    others = [*((bits, "affine") for bits in (2, 3, 5, 6)), (4, "mxfp4"), (4, "nvfp4")]
    cases += [product(draw.quantized(64, 128, *packing), draw.normal(40, 128), 0.1) for packing in others]
    # Here the weight's share cancels exactly, which leaves an update too small to survive being added to the weight.
    half, picks = draw.quantized(72, 64, 4), np.eye(64, dtype=np.float32)[:40]
    twice = half.mapped(lambda part: np.tile(part, 2))
    return [*cases, product(twice, np.hstack([picks, -picks]), 5e-4)]


@dataclass(frozen=True)
class Attention:
    """The output for [tokens, heads, head size] of distinct tokens, and the gradients by q, k and v."""

    packed: Packed
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    grad: np.ndarray
    causal: bool
    window: int | None
    cap: float | None

    @property
    def head_dim(self) -> int:
        return self.q.shape[2]

    @property
    def scale(self) -> float:
        return float(self.head_dim**-0.5)

    def expected(self) -> Arrays:
        count = self.packed.count
        visible = np.zeros((count, count), bool)
        for places in self.packed.places:
            behind = np.arange(len(places))[:, None] - np.arange(len(places))
            visible[np.ix_(places, places)] = (behind >= 0) & (behind < (self.window or count)) | (not self.causal)
        shared = (np.repeat(values, HEADS // KEY_HEADS, axis=1) for values in (self.k, self.v))
        q, grad, k, v = (values[:count].swapaxes(0, 1).astype(float) for values in (self.q, self.grad, *shared))
        scores = q @ k.swapaxes(1, 2) * self.scale
        scores = np.tanh(scores / self.cap) * self.cap if self.cap else scores
        weights = special.softmax(np.where(visible, scores, -np.inf), axis=2)
        output = weights @ v
        d_scores = weights * (grad @ v.swapaxes(1, 2) - (grad * output).sum(2, keepdims=True)) * self.scale
        d_scores *= 1 - np.square(scores / self.cap) if self.cap else 1
        spread = (d_scores.swapaxes(1, 2) @ q, weights.swapaxes(1, 2) @ grad)
        summed = (values.reshape(KEY_HEADS, -1, count, self.head_dim).sum(1) for values in spread)
        return [values.swapaxes(0, 1) for values in (output, d_scores @ k, *summed)]


def attentions(draw: Draw, *, with_cap: bool) -> list[Attention]:
    """The first is one sequence, which is also decoded over a cache."""

    def attention(
        lengths: list[int], shared: int = 0, size: int = 64, causal: bool = True, window: int | None = None,
        cap: float | None = None,
    ) -> Attention:  # fmt: skip
        rows = [np.where(np.arange(length) < shared, 0, number + 1) for number, length in enumerate(lengths)]
        packed = pack([TokenSequence(row, np.zeros(1, int)) for row in rows], share=True)
        tokens = round_up(packed.count, 16, 16)
        q, k, v, grad = (draw.normal(tokens, heads, size) for heads in (HEADS, KEY_HEADS, KEY_HEADS, HEADS))
        grad[packed.count :] = 0
        return Attention(packed, q, k, v, grad, causal, window, cap)

    cases = [attention([48]), attention([40, 27], size=128), attention([80, 75, 70], shared=66)]
    cases += [attention([40, 27], shared=5, window=12), attention([30, 17], causal=False)]
    cases += [attention([24], size=256), _with_large_scores(attention([40, 27]), _LARGE_QUERY[draw.dtype])]
    return cases + ([attention([30, 17], cap=2.0)] if with_cap else [])


def _with_large_scores(case: Attention, large: float) -> Attention:
    """Adds the same to every score, as Qwen2's biases do. A kernel that rounds its scores loses their differences.

    The size lies in the queries. In the keys, it would magnify the rounding that even FlashAttention has.
    """
    case.q[..., 0] = large
    case.k[..., 0] = 4
    return case


@dataclass(frozen=True)
class Loss:
    """Each target's log-probability, and its gradient by its hidden state."""

    hidden: np.ndarray
    head: np.ndarray
    targets: np.ndarray
    cap: float | None

    def expected(self) -> Arrays:
        logits = self.hidden.astype(float) @ self.head.T
        logits = np.tanh(logits / self.cap) * self.cap if self.cap else logits
        is_target, log_probabilities = np.eye(len(self.head))[self.targets], special.log_softmax(logits, axis=1)
        errors = (is_target - np.exp(log_probabilities)) * (1 - np.square(logits / self.cap) if self.cap else 1)
        return [(is_target * log_probabilities).sum(1, keepdims=True), errors @ self.head]


def losses(draw: Draw) -> list[Loss]:
    return [
        Loss(draw.normal(24, 64), draw.normal(300, 64, spread=0.2), draw.random.integers(0, 300, 24, np.int32), cap)
        for cap in (None, 4.0)
    ]


UPDATES = [Update(0.05, 0.5, 0.25, number) for number in (1, 2, 3)]


def adamw_change(weights: np.ndarray, grads: Arrays) -> np.ndarray:
    """What `UPDATES` add to the weights."""
    moved, exp_avg, exp_avg_sq = weights.astype(float), np.zeros(1), np.zeros(1)
    for update, grad in zip(UPDATES, grads):
        grad = grad.astype(float) * update.gradient_factor
        exp_avg = ADAM_BETAS[0] * exp_avg + (1 - ADAM_BETAS[0]) * grad
        exp_avg_sq = ADAM_BETAS[1] * exp_avg_sq + (1 - ADAM_BETAS[1]) * grad**2
        mean, square = (moment / (1 - beta**update.number) for moment, beta in zip((exp_avg, exp_avg_sq), ADAM_BETAS))
        moved -= update.learning_rate * (update.weight_decay * moved + mean / (np.sqrt(square) + ADAM_EPSILON))
    return moved - weights


def gap(found: Arrays, expected: Arrays) -> float:
    """The worst row's error, against the size of that row and of a usual one. One wrong row cannot hide in a mean."""
    gaps = []
    for given, wanted in zip(found, expected, strict=True):
        errors, sizes = (
            np.linalg.norm(x.reshape(len(wanted), -1), axis=1) for x in (given[: len(wanted)] - wanted, wanted)
        )
        gaps.append(np.max(errors / np.maximum(sizes, np.sqrt(np.mean(sizes**2)))))
    return float(np.max(gaps))


def decoded(length: int, ops: ArrayOps, attend: Callable[[Decoding, np.ndarray], np.ndarray]) -> np.ndarray:
    """A sequence's outputs, from two rows that are starts of it: their prompts in parts, and then a token in slots."""
    long, short, slots = Cache(), Cache(), Slots()
    first = attend(Decoding([(long, 30), (short, 7)]), np.r_[:30, :7])
    second = attend(Decoding([(long, length - 31)]), np.r_[30 : length - 1])
    slots.refill([short, long], (3, length + 5), ops)
    slots.lengths = [7, length - 1]
    last = attend(Decoding([], slots), np.array(slots.lengths))
    slots.lengths = [8]  # The short row goes on alone, with two drafted tokens and then with none.
    drafted = attend(Decoding([], slots, 2), np.r_[8:11])
    slots.lengths = [11]
    alone = attend(Decoding([], slots), np.r_[11:12])
    return np.concatenate([first[30:], last[:1], drafted, alone, first[12:30], second, last[1:]])

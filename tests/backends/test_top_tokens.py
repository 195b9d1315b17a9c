"""A model's top tokens, and the KL divergence from them with its gradient, against plain torch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from macft.adapters.methods import with_token_rows
from macft.backends import top_tokens
from macft.backends.runtime_config import RuntimeConfig
from macft.data.batching.objectives import KlDivergence, TopK, TopTokens
from macft.tasks.common.loss_positions import target_counts
from macft.tasks.sft import Supervised
from tests.support import oracle
from tests.support.distilling import class_log_probs, stock_kl, stock_log_probs
from tests.support.machines import needs_mlx
from tests.support.tiny import VOCABULARY

EXAMPLES = oracle.random_examples()
POSITIONS = int(EXAMPLES.loss_mask.sum())
SPLITS = [{}, {"micro_batch_tokens": 48, "loss_chunk": 7, "group_tokens": 96}]


class FromTeacher(Supervised):
    """The least of a task that trains on a teacher's top tokens at all of the loss positions of `EXAMPLES`."""

    def __init__(self, teacher):
        self.teacher = teacher

    def objective(self, examples, micro_batch, step, padded_size):
        by_example = np.split(np.arange(POSITIONS), np.cumsum(target_counts(examples))[:-1])
        positions = np.concatenate([by_example[index] for index in micro_batch])
        teacher = TopTokens(self.teacher.tokens[positions], self.teacher.log_probs[positions])
        return KlDivergence.from_teacher(teacher, 1 / POSITIONS, padded_size)


def top_of(log_probs, count=8):
    tokens = log_probs.topk(count).indices
    return TopTokens(tokens.int().numpy(), class_log_probs(log_probs, tokens).float().numpy())


def random_teacher(sharpness=3.0, vocab_size=VOCABULARY):
    logits = torch.randn(POSITIONS, vocab_size, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return top_of((sharpness * logits).log_softmax(-1))


def stock_gradient(stock, teacher):
    loss = stock_kl(stock_log_probs(stock, EXAMPLES), teacher).mean()
    loss.backward()
    return loss.item(), oracle.stock_gradients(stock)


def in_example_order(batches):
    """Joins (examples, values at their loss positions) of several micro-batches."""
    by_example = {}
    for indices, values in batches:
        by_example.update(zip(indices, np.split(values, np.cumsum(target_counts(EXAMPLES)[indices])[:-1])))
    return np.concatenate([by_example[index] for index in range(len(EXAMPLES))])


@pytest.mark.slow_except("gemma2")
@pytest.mark.parametrize("head", ["whole", "sliced", "streamed"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi", "granitemoehybrid"])
def test_the_loss_and_its_gradient_are_those_of_plain_torch(family, head, tiny_model, machine, tmp_path, request):
    """Gemma 2 caps its logits, Phi's head has a bias, and Granite, a hybrid mixture, scales its logits."""
    if head != "whole":
        request.getfixturevalue("sliced_head")
    folder = tiny_model(family)
    source = oracle.random_source(folder)
    teacher = random_teacher()
    expected = stock_gradient(oracle.stock_model(folder, oracle.saved(source, tmp_path / "adapter")), teacher)
    with oracle.Harness(source, machine, stream=2 if head == "streamed" else 0) as ours:
        for split in SPLITS:
            oracle.assert_same_gradient(ours.gradient(FromTeacher(teacher), EXAMPLES, **split), expected)


@pytest.mark.parametrize("head", ["whole", "streamed"])
def test_the_rows_of_new_tokens_get_their_gradient_whether_the_teacher_names_them_or_not(
    head, tiny_model, machine, tmp_path, request
):
    if head != "whole":
        request.getfixturevalue("sliced_head")
    folder = tiny_model("gemma2")
    source = oracle.random_source(folder)
    model = source.model.with_new_tokens(["<sail>", "e"], "")
    source = replace(source, model=model, adapter=with_token_rows(source.adapter, model, True, model.weights()))
    teacher = random_teacher(vocab_size=model.spec.vocab_size)
    assert np.isin(source.adapter.tokens, teacher.tokens).any()
    _, expected = stock_gradient(oracle.stock_model(folder, oracle.saved(source, tmp_path / "adapter")), teacher)
    with oracle.Harness(source, machine, stream=2 if head == "streamed" else 0) as ours:
        _, gradients = ours.gradient(FromTeacher(teacher), EXAMPLES, loss_chunk=16)
    (ours_rows,) = [value for name, value in gradients.items() if "lora" not in name]
    (stock_rows,) = [value for name, value in expected.items() if "lora" not in name]
    assert np.linalg.norm(ours_rows - stock_rows) < 1e-4 * np.linalg.norm(stock_rows)


def test_a_rest_too_small_to_tell_from_zero_leaves_the_loss_exact(llama, machine, tmp_path, monkeypatch):
    """The student is so sure of its top tokens that 1 minus their sum is 0, while the teacher gives the rest some."""
    source = oracle.random_source(llama)
    stock = oracle.stock_model(llama, oracle.saved(source, tmp_path / "adapter"))
    sharpness = 100
    sharp = (sharpness * stock_log_probs(stock, EXAMPLES)).log_softmax(-1)
    tokens = sharp.topk(8).indices
    assert class_log_probs(sharp, tokens)[:, -1].median() < np.log(1e-9)
    teacher = TopTokens(tokens.int().numpy(), random_teacher().log_probs)
    loss = stock_kl(sharp, teacher).mean()
    loss.backward()

    from_teacher = KlDivergence.from_teacher
    monkeypatch.setattr(KlDivergence, "from_teacher", lambda *a: replace(from_teacher(*a), temperature=1 / sharpness))
    with oracle.Harness(source, machine) as ours:
        actual = ours.gradient(FromTeacher(teacher), EXAMPLES)
    oracle.assert_same_gradient(actual, (loss.item(), oracle.stock_gradients(stock)), tolerance=3e-4)


def test_the_comparison_notices_a_rest_that_counts_the_chosen_tokens_too(llama, machine, tmp_path, monkeypatch):
    source = oracle.random_source(llama)
    teacher = random_teacher()
    expected = stock_gradient(oracle.stock_model(llama, oracle.saved(source, tmp_path / "adapter")), teacher)
    monkeypatch.setattr(top_tokens._SoftTargetSoftmax, "_masked", lambda _, logits, first_token: logits)
    with oracle.Harness(source, machine) as ours, pytest.raises(AssertionError):
        oracle.assert_same_gradient(ours.gradient(FromTeacher(teacher), EXAMPLES), expected)


@pytest.mark.parametrize("head", ["whole", "streamed"])
def test_top_tokens_and_scores_are_those_of_plain_torch(head, tiny_model, machine, tmp_path, request):
    if head != "whole":
        request.getfixturevalue("sliced_head")
    folder = tiny_model("gemma2")
    source = oracle.random_source(folder)
    with torch.no_grad():
        log_probs = stock_log_probs(oracle.stock_model(folder, oracle.saved(source, tmp_path / "adapter")), EXAMPLES)
    teacher = random_teacher()

    with oracle.Harness(source, machine, stream=2 if head == "streamed" else 0) as ours:
        ours.engine.reconfigure(RuntimeConfig(**SPLITS[1]), True)
        # More tokens are asked for than a slice has, and the vocabulary's last slices are left to the rest.
        top_k = TopK(count=40, vocab_size=VOCABULARY - 90)
        batches = list(ours.engine.top_tokens(EXAMPLES, range(len(EXAMPLES)), top_k))
        outputs = in_example_order(ours.engine.task_outputs(FromTeacher(teacher), EXAMPLES, range(len(EXAMPLES))))

    tokens = in_example_order((indices, top.tokens) for indices, top in batches)
    top_log_probs = in_example_order((indices, top.log_probs) for indices, top in batches)
    assert tokens.max() < top_k.vocab_size
    np.testing.assert_allclose(top_log_probs[:, :-1], log_probs[:, : top_k.vocab_size].topk(40).values, atol=2e-5)
    np.testing.assert_allclose(top_log_probs, class_log_probs(log_probs, torch.tensor(tokens).long()), atol=2e-5)
    np.testing.assert_allclose(-teacher.entropies - outputs[:, 0], stock_kl(log_probs, teacher), atol=2e-5)
    np.testing.assert_array_equal(outputs[:, 1], log_probs.argmax(-1))


def test_the_simulated_mac_gives_the_gradient_in_half_precision(llama, simulated_mac, tmp_path):
    source = oracle.random_source(llama)
    teacher = random_teacher()
    expected = stock_gradient(oracle.stock_model(llama, oracle.saved(source, tmp_path / "adapter")), teacher)
    simulated_mac()
    with oracle.Harness(source, {"backend": "mlx", "dtype": "bfloat16"}) as ours:
        oracle.assert_same_gradient(ours.gradient(FromTeacher(teacher), EXAMPLES), expected, tolerance=0.1)


@needs_mlx
@pytest.mark.parametrize("width", [1024, 1031])
def test_mlx_finds_the_largest_values_of_a_wide_row_by_its_groups(width):
    from macft.backends.mlx.losses import LOGIT_OPS

    values = np.random.default_rng(0).normal(size=(6, width)).astype(np.float32)
    values[0, -8:] += 10  # All of the largest lie together, and perhaps beyond the last whole group.
    columns = np.array(LOGIT_OPS.top_columns(LOGIT_OPS.framework.upload(values), 8))
    np.testing.assert_array_equal(np.sort(columns), np.sort(np.argsort(values)[:, -8:]))

"""Sampling draws from the model's own distribution, and the same on each backend."""

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import macft
from macft.backends.decoding.sampling import NOT_FINITE, Sampling, prepare_sampling
from macft.inference.generation.generator import generate_in_order
from tests.support import oracle
from tests.support.machines import backend_module

LOGITS = np.array([0.5, 2.0, -1.0, 1.0, 0.0, 1.5, -0.5], np.float32)


def sampled(machine, logits, samplings):
    sampling_inputs = prepare_sampling([(sampling, [row]) for row, sampling in enumerate(samplings)], logits.shape[1])
    upload = backend_module(machine["backend"], "arrays").upload
    on_device = upload(logits) if machine["backend"] == "mlx" else upload(logits, torch.device(machine["device"]))
    return np.array(backend_module(machine["backend"], "sampling").sample(on_device, sampling_inputs).tolist())


def stock_distribution(temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(temperature)(None, torch.tensor(LOGITS[None]).double())
    return TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 99)(None, scores)).softmax(1)[0].numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.5, 0, 1.0), (1.0, 0, 1.0), (2.0, 4, 1.0), (1.0, 0, 0.8), (2.0, 5, 0.7)]
)
def test_tokens_follow_transformers_distribution(temperature, top_k, top_p, machine):
    count = 6000
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p)
    counts = np.bincount(sampled(machine, np.tile(LOGITS, (count, 1)), [sampling] * count), minlength=len(LOGITS))
    expected = stock_distribution(temperature, top_k, top_p)
    assert ((counts > 0) == (expected > 0)).all()

    def fit(shares):
        return stats.chisquare(counts[counts > 0], count * shares[counts > 0] / shares[counts > 0].sum()).pvalue

    assert fit(expected) > 0.01 and fit(stock_distribution(1.6 * temperature, 0, 1.0)) < 1e-4


def test_each_row_has_its_own_settings_and_an_overflow_is_marked(machine):
    logits = np.tile(LOGITS, (6, 1))
    logits[4, 2] = np.nan
    logits[5, 0] = np.inf
    hot = {"temperature": 50.0}
    samplings = [Sampling(), Sampling(top_k=1, **hot), Sampling(top_p=0, **hot), Sampling(temperature=1e-60)]
    assert sampled(machine, logits, [*samplings, Sampling(), Sampling(**hot)]).tolist() == [1] * 4 + [NOT_FINITE] * 2


def test_a_seed_gives_the_same_answer_on_each_backend_and_no_seed_does_not(llama, machine):
    reference = macft.load(llama, machine={"device": "cpu"})
    model = macft.load(llama, machine=machine)
    options = {"max_tokens": 12, "temperature": 1.0}
    assert model.generate("Hello", seed=1, **options) == reference.generate("Hello", seed=1, **options)
    assert len({model.generate("Hello", seed=seed, **options) for seed in (1, 2, None, None)}) == 4


@pytest.mark.parametrize(
    "wrong",
    [{"top_p": 1.5}, {"top_k": -1}, {"temperature": float("nan")}, {"stop": [""]}, {"stop": ["a"] * 17}],
    ids=str,
)
def test_settings_out_of_range_are_refused(wrong, llama):
    with pytest.raises(macft.MacftError):
        macft.load(llama).generate("Hello", **wrong)


def test_min_p_keeps_the_tokens_that_transformers_keeps(machine):
    tokens = sampled(machine, np.tile(LOGITS, (400, 1)), [Sampling(temperature=2.0, min_p=0.4)] * 400)
    kept = MinPLogitsWarper(0.4)(None, torch.tensor(LOGITS[None]) / 2)[0].isfinite()
    assert set(tokens.tolist()) == set(kept.nonzero()[:, 0].tolist()) != set(range(len(LOGITS)))


def test_penalties_and_log_probs_follow_a_plain_loop_over_transformers(llama, machine):
    stock = oracle.stock_model(llama)
    prompt = [5, 6, 7, 5, 6, 7, 5]
    samplings = [
        Sampling(10),
        Sampling(10, repetition_penalty=3.0, top_log_probs=2),
        Sampling(10, presence_penalty=0.5, frequency_penalty=2, logit_bias=((9, 9.0), (11, 7.0)), top_log_probs=0),
        Sampling(10, presence_penalty=0.1, logit_bias=((83, -100.0),)),
    ]
    with macft.load(llama, machine=machine) as model:
        completions = [model._session.new_completion(prompt, sampling) for sampling in samplings]
        list(generate_in_order(model._session.engine, completions))
    assert len({tuple(completion.generated) for completion in completions}) == len(samplings)

    for completion, sampling in zip(completions, samplings):
        for position, token in enumerate(completion.generated):
            history = torch.tensor([prompt + completion.generated[:position]])
            logits = stock(history).logits[:, -1].detach()
            scores = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(history, logits)[0]
            counts = torch.bincount(history[0, len(prompt) :], minlength=len(scores))
            scores = scores - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
            for biased, bias in sampling.logit_bias:
                scores[biased] += bias
            assert token == scores.argmax()
            if sampling.top_log_probs is not None:
                expected = logits[0].log_softmax(0)
                reported = completion.log_probs[position]
                assert reported.log_prob == pytest.approx(float(expected[token]), abs=1e-4)
                assert [top for top, _ in reported.top] == expected.topk(sampling.top_log_probs).indices.tolist()

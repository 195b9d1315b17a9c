"""Sampling draws from the model's own distribution, and the same on each backend."""

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import macft
from macft.backends.decoding.sampling import NOT_FINITE, Sampling, prepare_sampling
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

"""The engine owns batching and recovery, and the gradient tests notice a fault in it."""

import signal
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from macft.backends.choice import choose_device
from macft.backends.load_spec import LoadSpec
from macft.backends.process_group import SingleProcess
from macft.backends.runtime_config import RuntimeConfig
from macft.recipe import Machine
from macft.runtime.engine import Engine, LocalBatch
from macft.tasks.sft import Supervised
from macft.tasks.task import StepBatch
from macft.training.interrupts import Interrupts
from tests.support import oracle
from tests.support.machines import TORCH

EXAMPLES = oracle.random_examples()
RUNTIME = RuntimeConfig(micro_batch_tokens=48)


def open_engine(folder, **options):
    source = oracle.random_source(folder)
    load_spec = LoadSpec(source.model.weights(), source.adapter, choose_device(Machine(**TORCH)), True, 0.3)

    def leaner(runtime):
        return replace(runtime, micro_batch_tokens=runtime.micro_batch_tokens // 2)

    return closing(Engine(load_spec, RUNTIME, leaner, SingleProcess(), **options))


def batch_of(indices, dropout_seed=None):
    return LocalBatch(StepBatch(Supervised(), EXAMPLES, indices), indices, dropout_seed)


def gradient_of(engine, batch, next_batch=None):
    engine.zero_grad()
    totals = engine.compute_gradient(batch, next_batch=next_batch)
    return totals["loss"], engine.state_dict("gradient")


def drop_the_last_micro_batch(monkeypatch):
    split = Engine._split
    monkeypatch.setattr(Engine, "_split", lambda engine, batch: split(engine, batch)[:-1])


def weight_each_micro_batch_by_itself(monkeypatch):
    build = Engine._training_micro_batch
    monkeypatch.setattr(
        Engine, "_training_micro_batch", lambda engine, _, indices: build(engine, batch_of(indices), indices)
    )


@pytest.mark.parametrize("stream", [0, 2], ids=["resident", "streamed"])
@pytest.mark.parametrize("plant_fault", [drop_the_last_micro_batch, weight_each_micro_batch_by_itself])
def test_the_gradient_tests_notice_a_fault_in_the_engine(plant_fault, stream, llama, tmp_path, monkeypatch):
    source = oracle.random_source(llama)
    stock = oracle.stock_model(llama, oracle.saved(source, tmp_path / "adapter"))
    loss = oracle.stock_loss(stock, EXAMPLES)
    loss.backward()
    expected = (loss.item(), oracle.stock_gradients(stock))
    with oracle.Harness(source, TORCH, stream=stream) as ours:
        oracle.assert_same_gradient(ours.gradient(Supervised(), EXAMPLES, micro_batch_tokens=48), expected)
        plant_fault(monkeypatch)
        faulty = ours.gradient(Supervised(), EXAMPLES, micro_batch_tokens=48)
    with pytest.raises(AssertionError):
        oracle.assert_same_gradient(faulty, expected)


@pytest.mark.parametrize(
    ("prefetched", "is_used"),
    [(batch_of([2, 3, 4], 7), True), (batch_of([2, 3, 4], 8), False), (batch_of([0, 1], 7), False)],
    ids=["the same", "another dropout seed", "other examples"],
)
def test_a_prefetched_micro_batch_serves_only_its_own_step(prefetched, is_used, llama, monkeypatch):
    built = []
    objective = Supervised.objective

    def counted_objective(*arguments):
        built.append(arguments)
        return objective(*arguments)

    monkeypatch.setattr(Supervised, "objective", counted_objective)
    batch = batch_of([2, 3, 4], 7)
    with open_engine(llama) as engine:
        expected = gradient_of(engine, batch)
        micro_batch_count = len(built)
        gradient_of(engine, batch_of([0, 1], 6), next_batch=prefetched)
        built.clear()
        oracle.assert_same_gradient(gradient_of(engine, batch), expected, tolerance=0)
    assert len(built) == micro_batch_count - is_used


def test_a_step_that_runs_out_of_memory_is_split_again_and_the_settings_can_be_restored(llama, monkeypatch):
    batch = batch_of([0, 1, 2, 3, 4])
    with open_engine(llama) as engine:
        expected = gradient_of(engine, batch)
        peaks = iter([0, 1 << 60])  # The second micro-batch is over the budget.
        monkeypatch.setattr(engine.model_runner, "peak_memory", lambda: next(peaks, 0))
        oracle.assert_same_gradient(gradient_of(engine, batch), expected)
        assert engine.runtime.micro_batch_tokens == 24
        engine.restore_initial_runtime()
        assert engine.runtime == RUNTIME


def test_an_interrupt_stops_both_training_and_scoring(llama):
    def interrupt():
        raise KeyboardInterrupt

    with open_engine(llama, check_interrupt=interrupt) as engine:
        with pytest.raises(KeyboardInterrupt):
            engine.compute_gradient(batch_of([0]))
        with pytest.raises(KeyboardInterrupt):
            engine.results(Supervised(), EXAMPLES)


def test_examples_that_are_not_asked_for_get_zeros(llama):
    with open_engine(llama) as engine:
        everything = engine.results(Supervised(), EXAMPLES)
        some = engine.results(Supervised(), EXAMPLES, [1, 3])
    np.testing.assert_allclose(some[[1, 3]], everything[[1, 3]], rtol=1e-5)
    assert not some[[0, 2, 4]].any()


@pytest.mark.parametrize("name", ["device", "runtime", "model_runner", "process_group"])
def test_its_settings_cannot_be_assigned_from_outside(name, llama):
    with open_engine(llama) as engine, pytest.raises(AttributeError):
        setattr(engine, name, None)


def test_a_signal_that_training_has_left_unanswered_stops_no_later_pass(llama):
    interrupts = Interrupts()
    with open_engine(llama, check_interrupt=interrupts.raise_if_requested) as engine:
        with interrupts:
            signal.raise_signal(signal.SIGINT)
        assert engine.results(Supervised(), EXAMPLES).any()

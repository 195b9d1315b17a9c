"""Rows with different adapters share a pass, and each gets the answer that it would get alone."""

from contextlib import closing
from dataclasses import replace
from itertools import chain, repeat

import numpy as np
import pytest

from macft.adapters.adapter import MAGNITUDE, Adapter, B
from macft.backends.decoding import mixed_lora
from macft.backends.decoding.mixed_lora import MixedLora, can_mix
from macft.backends.decoding.sampling import Sampling
from macft.inference.generation import prefix_cache
from macft.inference.generation.completions import Completion
from macft.inference.generation.generator import Generator
from macft.inference.generation.sequences import Request
from macft.inference.loading import load_engine
from macft.recipe import Machine
from tests.support import oracle, tiny
from tests.support.generating import generated

RANDOM = np.random.default_rng(0)
SYSTEM_PROMPT = RANDOM.integers(3, tiny.VOCABULARY, 36).tolist()
PROMPTS = [[*SYSTEM_PROMPT, 7, 8], [*SYSTEM_PROMPT, *range(30, 50)], [9, 10, 11]]
SAMPLINGS = [Sampling(5), Sampling(3, 0.7, seed=1), Sampling(4)]


def unlike_adapters(folder):
    """Returns LoRA, LoRA of another rank and scale on one matrix of the last layer, DoRA, and the base model."""
    source = oracle.random_source(folder, alpha=16)
    target = next(reversed(source.model.spec.blocks[-1].linears))
    small = oracle.random_source(folder, rank=2, alpha=90, layers=1, targets=[target]).adapter
    dora = oracle.random_source(folder, rank=3, alpha=9).adapter
    random = np.random.default_rng(2)
    magnitudes = {}
    for module in dora.scales:
        out_features = len(dora.tensors[f"{module}.{B}"])
        magnitudes[f"{module}.{MAGNITUDE}"] = random.uniform(0.5, 1.5, out_features).astype(np.float32)
    return source, [source.adapter, small, replace(dora, tensors=dora.tensors | magnitudes), Adapter()]


def alone(engine, adapters):
    answers = []
    for adapter in adapters:
        engine.use_adapter(adapter)
        answers.append(generated(engine, PROMPTS, SAMPLINGS))
    return answers


def together(engine, adapters, **cache_budget):
    """Returns each adapter's answers, and the number of passes that they took."""
    generator = Generator(engine)
    generator.cache_budget = replace(generator.cache_budget, **cache_budget)
    by_adapter = []
    for adapter in adapters:
        request = Request(adapter=adapter)
        by_adapter.append([Completion(prompt, (), sampling) for prompt, sampling in zip(PROMPTS, SAMPLINGS)])
        for completion in by_adapter[-1]:
            generator.add(completion, request)
    passes = 0
    while generator:
        generator.step()
        passes += 1
    return [[completion.generated for completion in completions] for completions in by_adapter], passes


@pytest.mark.slow_except("llama")
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_moe", "gemma3n_text", "gemma4", "nemotron_h", "lfm2"])
def test_each_row_gets_the_answer_of_its_own_adapter(family, tiny_model, machine):
    source, adapters = unlike_adapters(tiny_model(family))
    assert all(can_mix(source.model.spec, adapter) for adapter in adapters)
    with closing(load_engine(source, Machine(**machine))) as engine:
        expected = alone(engine, adapters)
        assert len(set(map(str, expected))) >= 3
        answers, passes = together(engine, adapters)
        assert answers == expected
        assert passes <= 7  # One adapter takes 6.
        assert together(engine, adapters[::-1], max_rows=3)[0] == expected[::-1]


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_adapters_mix_on_a_quantized_or_streamed_base(stream, llama, machine):
    source, adapters = unlike_adapters(llama)
    source = replace(source, metadata=replace(source.metadata, quantize=4))
    with closing(load_engine(source, Machine(**machine, stream=stream))) as engine:
        assert together(engine, adapters)[0] == alone(engine, adapters)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_half_precision_only_a_near_tie_changes_an_answer(dtype, tiny_model, machine):
    source, adapters = unlike_adapters(tiny_model("qwen2"))
    with closing(load_engine(source, Machine(**machine | {"dtype": dtype}))) as engine:
        answers, _ = together(engine, adapters)
        expected = alone(engine, adapters)
    is_same = [answer == single for pair in zip(answers, expected) for answer, single in zip(*pair)]
    assert sum(is_same) >= 10


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_adapters_mix_on_the_simulated_mac(family, tiny_model, simulated_mac):
    source, adapters = unlike_adapters(tiny_model(family))
    simulated_mac()
    with closing(load_engine(source, Machine(backend="mlx", dtype="float32"))) as engine:
        assert engine.device.kind == "gpu"
        assert together(engine, adapters)[0] == alone(engine, adapters)


def test_mlx_mixes_adapters_in_its_decoding_step_and_without_it(llama, monkeypatch):
    pytest.importorskip("mlx.core")
    from macft.backends.mlx.decoding import blocks, decoder

    source, adapters = unlike_adapters(llama)
    with closing(load_engine(source, Machine(backend="mlx", device="cpu"))) as engine:
        expected, _ = together(engine, adapters)
        for_rows = blocks.for_rows
        monkeypatch.setattr(blocks, "for_rows", lambda arrays, row_adapters: for_rows(arrays, row_adapters[::-1]))
        assert together(engine, adapters)[0] != expected
        monkeypatch.setattr(decoder.Decoder, "can_decode", lambda *_: False)
        assert together(engine, adapters)[0] == expected


def test_memory_that_is_freed_during_a_pass_changes_no_answer(llama, monkeypatch):
    pytest.importorskip("mlx.core")
    from macft.backends.mlx.decoding import decoder

    source, adapters = unlike_adapters(llama)
    with closing(load_engine(source, Machine(backend="mlx", device="cpu"))) as engine:
        expected = alone(engine, adapters)
        has_room = chain([False], repeat(True))
        monkeypatch.setattr(decoder.Decoder, "_has_room_for", lambda *_: next(has_room))
        assert together(engine, adapters)[0] == expected


def test_a_mixed_pass_follows_an_adapters_weights(llama, machine):
    source, (_, _, dora, base) = unlike_adapters(llama)
    with closing(load_engine(source, Machine(**machine))) as engine:
        before, _ = together(engine, [dora, base])
        engine.use_adapter(dora)
        engine.load_state_dict("weights", {name: 1.5 * tensor for name, tensor in dora.tensors.items()})
        assert together(engine, [dora, base])[0] == alone(engine, [dora, base]) != before


def _any_adapters_prefix(row, prefix):
    return len(prefix.tokens) < len(row.tokens) and prefix.tokens == row.tokens[: len(prefix.tokens)]


def _unmasked_scales(self, segment, ranks):
    return 1


FAULTS = {
    "a prefix of another adapter": (prefix_cache, "_can_start_from", _any_adapters_prefix),
    "every adapter's update": (MixedLora, "_token_scales", _unmasked_scales),
    "no magnitudes": (mixed_lora, "MAGNITUDE", "none"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_changes_an_answer(fault, llama, monkeypatch):
    source, adapters = unlike_adapters(llama)
    with closing(load_engine(source, Machine(backend="torch", device="cpu"))) as engine:
        expected = alone(engine, adapters)
        monkeypatch.setattr(*FAULTS[fault])
        assert together(engine, adapters)[0] != expected


def test_what_cannot_be_exact_is_not_mixed(llama, tiny_model):
    source = oracle.random_source(llama)
    adapter = source.adapter
    name = next(iter(adapter.tensors))
    for changes in (
        {"tokens": (5,)},
        {"fully_trained": frozenset([name])},
        {"tensors": adapter.tensors | {name: adapter.tensors[name] * np.nan}},
    ):
        assert not can_mix(source.model.spec, replace(adapter, **changes))
    for source in (
        oracle.random_source(tiny_model("qwen3_moe"), experts=True),
        oracle.random_source(tiny_model("glm4_moe_lite")),
    ):
        assert not can_mix(source.model.spec, source.adapter)

"""Each backend's way of decoding a few tokens gives what its plain pass gives."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from macft.adapters.adapter import MAGNITUDE, ROWS
from macft.adapters.methods import with_magnitudes
from macft.backends.choice import choose_device
from macft.backends.decoding.sampling import Sampling
from macft.backends.devices import FastPath
from macft.backends.optimizer import OptimizerStep
from macft.backends.self_check import checks, runner
from macft.backends.self_check.cases import relative_error
from macft.backends.torch.kernels import matmul
from macft.backends.torch.layers.lora import LoraLinear
from macft.inference.generation import generator as generator_module
from macft.inference.generation.completions import Completion
from macft.inference.generation.generator import Generator
from macft.inference.loading import load_engine
from macft.recipe import Machine
from tests.support import oracle, tiny
from tests.support.families import with_experts
from tests.support.generating import generated
from tests.support.machines import METAL, MLX

mx = pytest.importorskip("mlx.core")

from macft.backends.mlx.decoding import decoder, projections  # noqa: E402
from macft.backends.mlx.decoding.blocks import DecodingBlock  # noqa: E402
from macft.backends.mlx.decoding.cache_view import cache_view  # noqa: E402

# The rows leave one by one, and the last goes on alone until it has outgrown its slot of 64 tokens.
PROMPTS = [list(range(3, 23)), list(range(40, 97)), [7, 8, 9]]
SAMPLINGS = [Sampling(3), Sampling(11, 1.0, seed=1), Sampling(5, 0.7, seed=2, top_k=20)]
TOLERANCES = {"float32": 3e-5, "float16": 5e-3, "bfloat16": 0.04}
SLOTTED_FAMILIES = [family for family in tiny.DECODERS if family != "glm4_moe_lite"]
LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "original_max_position_embeddings": 61}
LONGROPE |= {"short_factor": np.linspace(1, 2, 32).tolist(), "long_factor": np.linspace(2, 9, 32).tolist()}


@pytest.fixture(autouse=True)
def _a_draft_at_every_third_token(monkeypatch):
    monkeypatch.setattr(generator_module, "draft", lambda tokens, most: [3, 4][:most] if len(tokens) % 3 == 0 else [])


def engine_for(source, machine):
    return closing(load_engine(source, Machine(**machine)))


def count_calls(monkeypatch, owner, name):
    """Returns a list that gains an entry at each call of this method."""
    calls = []
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(1) or method(*args, **kwargs))
    return calls


def error_from_the_plain_pass(engine):
    """Generates plainly, and then as usual with the same tokens forced. Returns the worst error of any logits."""
    model_runner = engine.model_runner
    sample = model_runner._sample
    plain_logits = []
    plain_tokens = []
    fast_logits = []

    def record(logits, sampling_inputs):
        plain_logits.append(model_runner._to_host(logits))
        plain_tokens.append(sample(logits, sampling_inputs))
        return plain_tokens[-1]

    def replay(logits, _):
        fast_logits.append(logits)
        return plain_tokens[len(fast_logits) - 1] + (0 * logits[:, 0] != 0)  # It is still waited for.

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder.Decoder, "can_decode", lambda *_: False)
        patch.setattr(
            LoraLinear, "_project_decoding", lambda layer, x: layer.context.tokenwise(layer, layer._project, x)
        )
        patch.setattr(model_runner, "_sample", record)
        generated(engine, PROMPTS, SAMPLINGS)
    with pytest.MonkeyPatch.context() as patch:
        mlx_steps = count_calls(patch, decoder.Decoder, "decode")
        torch_layers = count_calls(patch, LoraLinear, "_project_decoding")
        patch.setattr(model_runner, "_sample", replay)
        generated(engine, PROMPTS, SAMPLINGS)
    assert len(mlx_steps) >= 7 or torch_layers
    return relative_error([model_runner._to_host(logits) for logits in fast_logits], plain_logits)


def scaled_randomly(source, ending=""):
    """Changes each value of the adapter's tensors whose names have this ending."""
    random = np.random.default_rng(2)
    tensors = dict(source.adapter.tensors)
    for name, tensor in tensors.items():
        if name.endswith(ending):
            tensors[name] = tensor * random.uniform(0.5, 1.5, tensor.shape).astype(np.float32)
    return replace(source, adapter=replace(source.adapter, tensors=tensors))


def with_dora(source):
    return scaled_randomly(replace(source, adapter=with_magnitudes(source.adapter, source.model.weights())), MAGNITUDE)


def with_trained_tokens(source):
    """Gives nearly every token a trained embedding, so that each decoded step reads one."""
    rows = np.random.default_rng(3).normal(0, 0.1, (tiny.VOCABULARY - 3, source.model.spec.hidden_size))
    tensors = source.adapter.tensors | {f"{source.model.spec.embed_tokens}.{ROWS}": rows.astype(np.float32)}
    return replace(source, adapter=replace(source.adapter, tensors=tensors, tokens=tuple(range(3, tiny.VOCABULARY))))


def at_4_bits(source):
    return replace(source, metadata=replace(source.metadata, quantize=4))


ADAPTERS = {
    "dora": lambda make: with_dora(oracle.random_source(make("qwen2"))),
    "tokens": lambda make: with_trained_tokens(oracle.random_source(make("gemma3_text"))),
    "4 bits": lambda make: at_4_bits(oracle.random_source(make())),
    "some layers": lambda make: with_dora(oracle.random_source(make(), layers=1, targets=["v_proj", "up_proj"])),
    # A scale of 2 rounds alike wherever it is applied. With another, float16 may choose other experts at a near tie.
    "experts": lambda make: oracle.random_source(make("qwen3_moe"), experts=True, alpha=8),
    "longrope": lambda make: oracle.random_source(
        make("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=61)
    ),
}


@pytest.mark.slow_except("mistral")
@pytest.mark.parametrize("family", SLOTTED_FAMILIES)
def test_each_family_decodes_as_in_the_plain_pass(family, tiny_model, monkeypatch):
    projected = count_calls(monkeypatch, projections.Projection, "__call__")
    builds = count_calls(monkeypatch, decoder.Decoder, "_build")
    with engine_for(with_experts(tiny_model(family)), MLX) as engine:
        projected.clear()
        builds.clear()
        assert error_from_the_plain_pass(engine) < TOLERANCES["float32"]
    # The layers that are thought to share an input really do.
    assert len(projected) == len(builds) * sum(len(block.linears_by_input) for block in engine.spec.blocks)


@pytest.mark.slow_except("dora-float32")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_each_kind_of_adapter_decodes_as_in_the_plain_pass(adapter, dtype, tiny_model, machine):
    with engine_for(ADAPTERS[adapter](tiny_model), machine | {"dtype": dtype}) as engine:
        assert error_from_the_plain_pass(engine) < TOLERANCES[dtype]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral", "gemma3n_text", "gpt_oss", "qwen3_5_text", "nemotron_h"])
def test_metal_decodes_as_in_the_plain_pass(family, tiny_model, simulated_mac):
    source = at_4_bits(oracle.random_source(tiny_model(family)))
    simulated_mac()
    with engine_for(source, METAL | {"dtype": "float16"}) as engine:
        assert error_from_the_plain_pass(engine) < TOLERANCES["float16"]


@pytest.mark.slow
def test_one_compiled_block_serves_every_layer_and_token(llama, simulated_mac, mlx_compiles, monkeypatch):
    source = at_4_bits(oracle.random_source(llama))
    simulated_mac()
    with engine_for(source, METAL | {"dtype": "bfloat16"}) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(generator_module, "draft", lambda *_: [])
            traces = count_calls(patch, DecodingBlock, "__call__")
            generated(engine, [[5] * 30], [Sampling(60)])
            assert len(traces) == 2  # One for slots of 64 tokens, and one for 128.
            engine.load_state_dict("weights", scaled_randomly(source).adapter.tensors)
            generated(engine, [[5] * 30], [Sampling(60)])
            assert len(traces) == 2
        assert error_from_the_plain_pass(engine) < TOLERANCES["bfloat16"]


def test_only_a_layer_with_a_float32_bias_has_a_float32_output(tiny_model):
    with engine_for(oracle.random_source(tiny_model("qwen2")), MLX | {"dtype": "bfloat16"}) as engine:
        model = engine.model_runner._model
        layers = [model.blocks[0].layers[f"self_attn.{name}_proj"] for name in "qkv"]
        for layer in layers[:2]:
            layer.set_arrays({"bias": layer["bias"].astype(mx.float32) + 300})
        (matrix,) = projections.stack_matrices(layers)
        projection, arrays = projections.arrange(matrix, {}, {}, {}, mx.bfloat16)
        x = mx.ones((2, 1, 128), mx.bfloat16)
        outputs = projection(x, arrays, engine.device)
        for layer in layers:
            expected = x @ layer["weight"].T + layer["bias"]
            assert outputs[layer.path].dtype == expected.dtype and mx.array_equal(outputs[layer.path], expected)


@pytest.mark.parametrize("window", [None, 512])
def test_a_long_answer_has_few_shapes_and_sees_the_right_keys(window):
    shapes = set()
    for length in range(1, 16384, 7):
        view = cache_view([length], 0, window, capacity=16384)
        shapes.add((view.start, view.stop))
        visible = view.start + np.flatnonzero(np.array(view.visible))
        assert (visible[0], visible[-1]) == (max(0, length + 1 - (window or 16384)), length)
    assert len(shapes) < 50


@pytest.mark.parametrize("change", ["load", "step"])
def test_answers_follow_the_adapters_weights(change, llama, machine):
    source = with_dora(oracle.random_source(llama))
    with engine_for(source, machine) as engine:
        before = generated(engine, PROMPTS[:1], [Sampling(4)])
        if change == "load":
            engine.load_state_dict("weights", scaled_randomly(source).adapter.tensors)
        else:
            engine.model_runner._model.adapter.optimizer.allocate()
            engine.load_state_dict("gradient", source.adapter.tensors)
            generated(engine, PROMPTS[:1], [Sampling(4)])
            engine.optimizer_step(OptimizerStep(learning_rate=0.05, weight_decay=0, gradient_factor=1, number=1))
        assert error_from_the_plain_pass(engine) < TOLERANCES["float32"]
        assert generated(engine, PROMPTS[:1], [Sampling(4)]) != before


def test_a_stale_adapter_is_noticed(llama, machine, monkeypatch):
    source = with_dora(oracle.random_source(llama))
    with engine_for(source, machine) as engine:
        generated(engine, PROMPTS[:1], [Sampling(4)])
        monkeypatch.setattr(decoder.Decoder, "forget_adapters", lambda _: None)
        monkeypatch.setattr("macft.backends.torch.model.TorchModel._forget_casts", lambda _: None)
        engine.load_state_dict("weights", scaled_randomly(source).adapter.tensors)
        assert error_from_the_plain_pass(engine) > 0.01


def test_the_next_step_is_built_before_the_token_is_waited_for(llama, monkeypatch):
    monkeypatch.setattr(generator_module, "draft", lambda *_: [])
    with engine_for(oracle.random_source(llama), MLX) as engine:
        generator = Generator(engine)
        generator.add(Completion([5, 6, 7], (), Sampling(20, 1.0)))
        for _ in range(2):
            generator.step()
        events = []
        for owner, name in ((mx, "eval"), (mx, "async_eval"), (mx.array, "tolist"), (decoder.Decoder, "_build")):
            function = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *args, f=function, name=name: events.append(name) or f(*args))
        generator.step()
        assert set(events[:-2]) == {"async_eval"} and events[-2:] == ["_build", "tolist"]


def test_neither_the_weights_nor_the_cache_are_held_twice(tiny_model, monkeypatch):
    monkeypatch.setattr(generator_module, "draft", lambda *_: [])
    source = oracle.random_source(tiny_model(), rank=1)
    with engine_for(source, MLX) as engine:
        mx.synchronize()
        loaded = mx.get_active_memory()
        generated(engine, [[5, 6, 7]], [Sampling(4)])
        mx.synchronize()
        assert mx.get_active_memory() - loaded < 0.05 * 4 * sum(block.parameters for block in engine.spec.blocks)

        generator = Generator(engine)
        generator.add(Completion([5] * 130, (), Sampling(20)))
        addresses = []
        for _ in range(6):
            generator.step()
            mx.synchronize()
            buffers = [buffer for pair in generator._slots.keys_and_values.values() for buffer in pair]
            addresses.append([np.array(buffer, copy=False).ctypes.data for buffer in buffers])
            del buffers
        assert addresses[2] and addresses[2:] == [addresses[2]] * 4


def test_an_unfinished_answer_keeps_no_weights_of_a_closed_model(llama, monkeypatch):
    """The server has such answers when another request makes the engine load the model again."""
    monkeypatch.setattr(generator_module, "draft", lambda *_: [])
    with engine_for(oracle.random_source(llama), MLX) as engine:
        generator = Generator(engine)
        generator.add(Completion([5, 6, 7], (), Sampling(20)))
        for _ in range(3):
            generator.step()
        model = weakref.ref(engine.model_runner._model)
    assert model() is None and generator


def test_with_no_room_for_the_adapters_copy_the_plain_pass_answers(llama, monkeypatch):
    source = oracle.random_source(llama)
    with engine_for(source, MLX) as engine:
        expected = generated(engine, PROMPTS, SAMPLINGS)
        engine.load_state_dict("weights", source.adapter.tensors)
        steps = count_calls(monkeypatch, decoder.Decoder, "decode")
        monkeypatch.setattr(mx, "get_active_memory", lambda: engine.device.budget - 1000)
        assert generated(engine, PROMPTS, SAMPLINGS) == expected and not steps


def test_each_token_may_be_asked_for_by_another_thread(llama, monkeypatch):
    # A new thread often gets the number of one that has ended.
    monkeypatch.setattr(decoder, "threading", SimpleNamespace(**vars(threading) | {"get_ident": lambda: 1}))
    with engine_for(oracle.random_source(llama), MLX) as engine:
        expected = generated(engine, PROMPTS[:1], [Sampling(6)])
        generator = Generator(engine)
        completion = Completion(PROMPTS[0], (), Sampling(6))
        generator.add(completion)
        while generator:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(generator.step).result()
        assert [completion.generated] == expected


def failed_decoding_checks(machine):
    device = choose_device(Machine(**machine))
    return {check.name for check in checks._decoding_checks(device) if not runner._run(check, device).passed}


def test_the_self_check_notices_a_placeholder_that_is_not_shared(monkeypatch):
    install = decoder.Decoder._install_placeholders
    monkeypatch.setattr(decoder.Decoder, "_install_placeholders", lambda *args: list(map(np.copy, install(*args))))
    assert failed_decoding_checks(MLX) == {FastPath.DECODING_STEP}


@pytest.mark.slow
def test_the_self_check_notices_a_wrong_compiled_step(simulated_mac, monkeypatch):
    simulated_mac()
    assert not failed_decoding_checks(METAL | {"dtype": "bfloat16"})

    def without_a_mask(lengths, drafted, window, capacity):
        view = cache_view(lengths, drafted, window, capacity)
        return view._replace(visible=None) if capacity else view

    monkeypatch.setattr(decoder, "cache_view", without_a_mask)
    assert failed_decoding_checks(METAL | {"dtype": "bfloat16"}) == {FastPath.COMPILED_DECODING}


@pytest.mark.parametrize("rows", [0, 1, 2, 5, 6])
@pytest.mark.parametrize("out_features", [192, 200, 257])
def test_a_few_rows_times_bands_of_a_matrix_are_the_product(rows, out_features):
    x = torch.randn(48, rows).T
    matrix = torch.randn(out_features, 48)
    product = matmul.multiply(x, matrix)
    torch.testing.assert_close(product, x @ matrix.T)
    assert product.is_contiguous()

"""With images in its rows, each family gives transformers' logits and PEFT's gradients, however a step is computed."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from macft.adapters.methods import full_tuning_adapter, with_magnitudes, with_token_rows
from macft.backends.decoding.sampling import Sampling
from macft.data.batching.batches import Batcher
from macft.data.batching.image_inputs import SequenceImages
from macft.data.batching.layouts import RowGroups, Varlen
from macft.data.batching.order import DataOrder
from macft.errors import MacftError
from macft.inference.generation import generator as generator_module
from macft.inference.generation import prefix_cache
from macft.inference.generation.completions import Completion
from macft.inference.generation.generator import Generator, check_no_placeholders
from macft.planning.kv_cache import kv_cache_budget
from macft.recipe import Lora
from macft.runtime.frozen_layer_cache import FrozenLayerCache
from macft.tasks.sft import Supervised
from tests.support import oracle, vision_oracle
from tests.support.machines import METAL, MLX, TORCH, needs_mlx
from tests.support.staged_models import staged_gradient
from tests.support.vision_oracle import MODELS

_ONE_ROW_EACH = 16
_ORDINARY_TOKENS = 200
_KV_CACHE_BYTES = 1 << 26
_HALF_PRECISION_ERROR = {"float16": 0.01, "bfloat16": 0.08}


class Case:
    """A tiny model with a random adapter, some rows, and what transformers and PEFT make of them."""

    def __init__(
        self, folder, adapter_folder, bits=None, chats=vision_oracle.CHATS, change=lambda source: source, **lora
    ):
        self.source = change(oracle.random_source(folder, **lora))
        self.rows = vision_oracle.encoded(folder, chats)
        self.examples = vision_oracle.examples_of(self.rows)
        self.stock = oracle.stock_model(folder, oracle.saved(self.source, adapter_folder), bits=bits)
        loss, self.logits = vision_oracle.stock_loss(self.stock, self.rows)
        loss.backward()
        self.gradient = (loss.item(), oracle.stock_gradients(self.stock))


@pytest.fixture(scope="module")
def case_of(tiny_vision_model, tmp_path_factory):
    @cache
    def get(name, **settings):
        folder = vision_oracle.model_folder(tiny_vision_model, name)
        return Case(folder, tmp_path_factory.mktemp("adapter"), **settings)

    return get


def decoding_error(engine, case, monkeypatch, prefill_tokens):
    """Generates for all rows together. Returns the worst error of any step's logits against a whole pass of PEFT's."""
    monkeypatch.setattr(generator_module, "_MAX_PREFILL_TOKENS", prefill_tokens)
    monkeypatch.setattr(generator_module, "draft", lambda tokens, most: [3, 4][:most] if len(tokens) % 2 else [])
    monkeypatch.setattr(prefix_cache, "_MIN_TOKENS_SAVED", 2)
    sample = type(engine.model_runner)._sample
    recorded = []

    def record(logits, sampling_inputs):
        recorded.append(logits)
        # A random model may write a placeholder, which transformers would refuse.
        return 3 + sample(engine.model_runner, logits, sampling_inputs) % _ORDINARY_TOKENS

    monkeypatch.setattr(engine.model_runner, "_sample", record)
    generator = Generator(engine, kv_cache_budget(engine.spec, engine.device, _KV_CACHE_BYTES))
    completions = []
    for number, row in enumerate(case.rows):
        # The last row goes on alone, and so has drafts.
        sampling = Sampling(12 if row is case.rows[-1] else 2 + number)
        completions.append(Completion(row.tokens.ids, (), sampling, SequenceImages.of(row.tokens)))
        generator.add(completions[-1])
    while generator:
        generator.step()

    ours = np.concatenate([engine.model_runner._to_host(logits) for logits in recorded])
    errors = []
    for row, completion in zip(case.rows, completions):
        with torch.no_grad():
            logits = vision_oracle.stock_logits(case.stock, row, completion.generated).numpy()
        for expected in logits[completion.prompt_length - 1 : -1]:
            errors.append(np.linalg.norm(ours - expected, axis=1).min() / np.linalg.norm(expected))
    return max(errors)


@pytest.mark.slow_except("idefics3")
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_under_any_split(name, case_of, machine):
    case = case_of(name)
    with oracle.Harness(case.source, machine) as ours:
        np.testing.assert_allclose(ours.logits(case.examples), case.logits, atol=1e-4)
        for settings in ({}, {"share": False, "micro_batch_tokens": _ONE_ROW_EACH, "recompute": 2}):
            oracle.assert_same_gradient(ours.gradient(Supervised(), case.examples, **settings), case.gradient)


@pytest.mark.slow_except("qwen3_vl")
@pytest.mark.parametrize("name", MODELS)
def test_decoding_with_a_cache(name, case_of, machine, monkeypatch):
    case = case_of(name)
    with oracle.Harness(case.source, machine) as ours:
        # A chunk of this size would end within each image.
        assert decoding_error(ours.engine, case, monkeypatch, prefill_tokens=11) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_an_adapted_tower(name, case_of, machine):
    case = case_of(name, vision=True)
    assert any(case.source.model.spec.vision.holds(name) for name in case.gradient[1])
    with oracle.Harness(case.source, machine) as ours:
        np.testing.assert_allclose(ours.logits(case.examples), case.logits, atol=1e-4)
        for settings in ({}, {"micro_batch_tokens": _ONE_ROW_EACH, "recompute": 2}):
            oracle.assert_same_gradient(ours.gradient(Supervised(), case.examples, **settings), case.gradient)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_streamed_blocks_hand_back_the_gradient_of_deepstack_and_per_layer_inputs(name, case_of, machine):
    case = case_of(name, vision=True)
    with oracle.Harness(case.source, machine, stream=case.source.model.spec.num_hidden_layers) as ours:
        gradient = ours.gradient(Supervised(), case.examples, micro_batch_tokens=100, group_tokens=1000, recompute=1)
    oracle.assert_same_gradient(gradient, case.gradient)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_blocks_on_two_ranks(name, case_of, machine):
    case = case_of(name)
    stages = [{"layers": range(1)}, {"layers": range(1, case.source.model.spec.num_hidden_layers)}]
    oracle.assert_same_gradient(
        staged_gradient(case.source, machine, Supervised(), case.examples, stages), case.gradient
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_cached_outputs_of_frozen_blocks(name, case_of, machine):
    case = case_of(name, layers=1)
    order = DataOrder(len(case.examples), len(case.examples), 0)
    with oracle.Harness(case.source, machine) as ours:
        ours.engine._frozen_layer_cache = FrozenLayerCache(case.examples, order)
        gradient = ours.gradient(Supervised(), case.examples, repeats=2, caches_frozen_outputs=True)
    oracle.assert_same_gradient(gradient, case.gradient)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_4_bits(name, case_of, machine):
    case = case_of(name, bits=4)
    with oracle.Harness(case.source, machine, bits=4) as ours:
        oracle.assert_same_gradient(ours.gradient(Supervised(), case.examples), case.gradient)


def with_dora_and_trained_tokens(source):
    model = source.model.with_new_tokens(["?", "."], "")  # The rows have both.
    adapter = with_token_rows(with_magnitudes(source.adapter, model.weights()), model, True, model.weights())
    return replace(source, model=model, adapter=adapter)


@pytest.mark.slow
def test_dora_and_trained_tokens_beside_an_adapted_tower(case_of, machine):
    case = case_of("gemma3", vision=True, change=with_dora_and_trained_tokens)
    with oracle.Harness(case.source, machine) as ours:
        oracle.assert_same_gradient(ours.gradient(Supervised(), case.examples), case.gradient)


@pytest.mark.slow
def test_full_tuning(case_of, machine):
    case = case_of("qwen3_vl")
    model = case.source.model
    stock = oracle.stock_model(model.files.folder)
    loss, _ = vision_oracle.stock_loss(stock, case.rows)
    loss.backward()
    in_blocks = {name: grad for name, grad in oracle.stock_gradients(stock).items() if model.spec.layers_prefix in name}
    with oracle.Harness(replace(case.source, adapter=full_tuning_adapter(model, Lora())), machine) as ours:
        oracle.assert_same_gradient(ours.gradient(Supervised(), case.examples), (loss.item(), in_blocks))


def half_precision_error(case, machine):
    with oracle.Harness(case.source, machine) as ours:
        _, gradients = ours.gradient(Supervised(), case.examples, loss_scale=16.0)
    _, expected = case.gradient
    ours = np.concatenate([gradients[name].ravel() for name in expected])
    theirs = np.concatenate([grad.ravel() for grad in expected.values()])
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("idefics3", "float16"), ("qwen3_vl", "bfloat16"), ("gemma3", "bfloat16")])
def test_half_precision(name, dtype, case_of, machine):
    assert half_precision_error(case_of(name, vision=True), machine | {"dtype": dtype}) < _HALF_PRECISION_ERROR[dtype]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_on_the_simulated_mac(name, case_of, simulated_mac, monkeypatch):
    case = case_of(name, vision=True)
    simulated_mac()
    with oracle.Harness(case.source, METAL | {"dtype": "float32"}) as ours:
        oracle.assert_same_gradient(ours.gradient(Supervised(), case.examples, compile=True), case.gradient)
        assert decoding_error(ours.engine, case, monkeypatch, prefill_tokens=20) < 1e-4


@needs_mlx
@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_compiled_blocks_take_each_micro_batchs_images(name, case_of, mlx_compiles):
    """The rows with the same token ids have the same shapes, and so share their compiled functions."""
    case = case_of(name)
    with oracle.Harness(case.source, MLX) as ours:
        expected = ours.gradient(Supervised(), case.examples, step=[1, 2], micro_batch_tokens=_ONE_ROW_EACH)
        compiled = ours.gradient(
            Supervised(), case.examples, step=[1, 2], micro_batch_tokens=_ONE_ROW_EACH, compile=True
        )
    oracle.assert_same_gradient(compiled, expected)


@needs_mlx
@pytest.mark.slow
def test_an_image_that_spans_tiles_and_ends_a_shared_prefix(tiny_vision_model, tmp_path, as_on_a_mac, monkeypatch):
    monkeypatch.setattr("macft.backends.mlx.layers.attention.TILE_HEIGHT", 16)
    folder = vision_oracle.model_folder(tiny_vision_model, "gemma4_26b")
    chats = [[vision_oracle.WIDE, question] for question in ("Why?", "How many are there?")]
    case = Case(folder, tmp_path / "adapter", chats=chats)
    with oracle.Harness(case.source, MLX) as ours:
        prefix, questions = ours.batcher(1).arrange(case.examples, [0, 1]).layout.groups
        assert prefix.lookahead.max() > 16 and questions.lookahead is None
        oracle.assert_same_gradient(ours.gradient(Supervised(), case.examples), case.gradient)


def test_questions_share_their_image_and_other_images_share_nothing(case_of):
    case = case_of("idefics3")
    batcher = Batcher(case.source.model.spec, 1)
    first, same_images, other_image = batcher.arrange(case.examples, [0, 1, 2]).prefix_tree.flat_indices
    spans = case.rows[0].tokens.image_spans()
    assert case.rows[1].tokens.ids == case.rows[2].tokens.ids
    assert np.array_equal(first[: spans[-1].stop], same_images[: spans[-1].stop])
    assert set(first) & set(other_image) == set(first[: spans[0].start])


def test_flash_attention_is_not_given_an_image_that_attends_both_ways(case_of):
    case = case_of("gemma3")
    batcher = Batcher(case.source.model.spec, 1, varlen=True)
    assert isinstance(batcher.arrange(case.examples, [0]).layout, RowGroups)
    assert isinstance(batcher.arrange(case.examples, [3]).layout, Varlen)


def test_completions_about_one_image_prefill_it_once(case_of, monkeypatch):
    case = case_of("idefics3")
    tokens = case.rows[0].tokens
    image_tokens = []
    with oracle.Harness(case.source, TORCH) as ours:
        next_tokens = ours.model_runner.next_tokens

        def counted(batch, *arguments):
            image_tokens.append(len(batch.images.positions) if batch.images else 0)
            return next_tokens(batch, *arguments)

        monkeypatch.setattr(ours.model_runner, "next_tokens", counted)
        generator = Generator(ours.engine, kv_cache_budget(ours.spec, ours.device, _KV_CACHE_BYTES))
        for seed in range(4):
            generator.add(Completion(tokens.ids, (), Sampling(2, 1.0, seed), SequenceImages.of(tokens)))
        while generator:
            generator.step()
    assert sum(image_tokens) == sum(image.token_count for image in tokens.images)


def test_a_prompt_that_has_lost_its_images_is_refused(case_of):
    case = case_of("idefics3")
    with pytest.raises(MacftError, match="no image came with it"):
        check_no_placeholders(case.source.model.spec, case.rows[0].tokens.ids)

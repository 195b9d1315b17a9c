"""A row gets the same answer in any batch."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

import macft
from macft.backends.decoding import kv_cache
from macft.backends.decoding.sampling import NOT_FINITE, Sampling
from macft.inference.generation import generator as generator_module
from macft.inference.generation.completions import Completion, TextCompletion
from macft.inference.generation.generator import Generator
from macft.inference.generation.prompt_lookup import draft
from macft.inference.loading import load_engine
from macft.models.base import open_model
from macft.recipe import Machine
from tests.support import oracle, runs, tiny
from tests.support.generating import generated

KINDS = {"dense": "mistral", "mixture": "qwen3_moe", "hybrid": "qwen3_5_text", "library caches": "glm4_moe_lite"}


def random_rows(seed, count=7):
    """Returns prompts of mixed lengths, of which some share a prefix and two are equal, and each one's max_tokens."""
    random = np.random.default_rng(seed)
    shared = random.integers(3, tiny.VOCABULARY, 40).tolist()
    prompts = [shared * (row % 4 > 0) + random.integers(3, 99, random.integers(1, 30)).tolist() for row in range(count)]
    return [*prompts, prompts[-1]], random.integers(1, 9, count + 1).tolist()


def engine_for(folder, machine, **settings):
    return closing(load_engine(oracle.random_source(folder), Machine(**machine, **settings)))


def spy_on_passes(engine, monkeypatch):
    """Returns a list that gains, for each pass, its number of tokens, its number of outputs and its slots' shape."""
    passes = []
    run = engine.model_runner.next_tokens

    def next_tokens(batch, decoding, sampling_inputs):
        passes.append((len(batch.embedding_indices), len(batch.loss_positions), decoding.slots.shape))
        return run(batch, decoding, sampling_inputs)

    monkeypatch.setattr(engine.model_runner, "next_tokens", next_tokens)
    return passes


@pytest.mark.slow_except("dense")
@pytest.mark.parametrize("kind", KINDS)
def test_greedy_answers_in_a_batch_are_single_ones_and_transformers(kind, tiny_model, machine, tmp_path):
    folder = tiny_model(KINDS[kind])
    (prompts, counts) = random_rows(0)
    stock = oracle.stock_model(folder, oracle.saved(oracle.random_source(folder), tmp_path / "adapter"))
    expected = []
    for prompt, count in zip(prompts, counts):
        tokens = stock.generate(
            input_ids=torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=None
        )
        expected.append(tokens[0, len(prompt) :].tolist())
    with engine_for(folder, machine) as engine:
        for rows in (1, 3, 64):
            assert generated(engine, prompts, map(Sampling, counts), max_rows=rows) == expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_rows_and_sampling_in_any_room(seed, tiny_model, machine):
    prompts, counts = random_rows(seed, 10)
    samplings = [Sampling(4 * n, row % 3 / 2, seed, 1 - row % 2 / 5, row % 4 * 9) for row, n in enumerate(counts)]
    with engine_for(tiny_model(["mistral", "lfm2"][seed % 2]), machine, micro_batch_tokens=16 << seed) as engine:
        alone = generated(engine, prompts, samplings, range(3, 20), max_rows=1)
        assert generated(engine, prompts, samplings, range(3, 20), max_rows=2 + 2 * seed) == alone
        assert generated(engine, prompts[::-1], samplings[::-1], range(3, 20))[::-1] == alone


def test_a_slot_that_shows_its_last_rows_keys_is_noticed(llama, machine, monkeypatch):
    prompts, counts = random_rows(0)
    with engine_for(llama, machine) as engine:
        expected = generated(engine, prompts, map(Sampling, counts), max_rows=1)
        refill = kv_cache.SlottedKVCache.refill

        def without_moves(slots, sources, *rest):
            unmoved = [slot if isinstance(source, int) else source for slot, source in enumerate(sources)]
            refill(slots, unmoved, *rest)

        monkeypatch.setattr(kv_cache.SlottedKVCache, "refill", without_moves)
        assert generated(engine, prompts, map(Sampling, counts)) != expected


def test_metals_route_gives_the_same_answers(llama, request):
    pytest.importorskip("mlx.core")
    (prompts, counts) = random_rows(1)
    machine = {"backend": "mlx", "device": "cpu"}
    with engine_for(llama, machine) as engine:
        expected = generated(engine, prompts, map(Sampling, counts))
        request.getfixturevalue("as_on_a_mac")
        assert generated(engine, prompts, map(Sampling, counts)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hybrid", "library caches"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_near_the_likeliest_tokens(dtype, kind, tiny_model, machine, tmp_path):
    folder = tiny_model(KINDS[kind])
    (prompts, counts) = random_rows(2, 3)
    stock = oracle.stock_model(folder, oracle.saved(oracle.random_source(folder), tmp_path / "adapter"))
    with engine_for(folder, machine | {"dtype": dtype}) as engine:
        answers = generated(engine, prompts, map(Sampling, counts))
    ranks = []
    for prompt, answer in zip(prompts, answers):
        logits = oracle.stock_logits(stock, prompt + answer)[len(prompt) - 1 : -1]
        ranks += (logits > logits[range(len(answer)), answer][:, None]).sum(1).tolist()
    assert np.mean(np.array(ranks) < 3) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixture", "library caches"])
def test_a_streamed_model_answers_in_batches_too(kind, tiny_model, machine):
    prompts, counts = random_rows(3, 3)
    with engine_for(tiny_model(KINDS[kind]), machine) as engine:
        expected = generated(engine, prompts, map(Sampling, counts))
    with engine_for(tiny_model(KINDS[kind]), machine, stream=True) as engine:
        assert generated(engine, prompts, map(Sampling, counts)) == expected


def test_a_shared_prompt_is_computed_once_and_finished_rows_are_replaced(llama, machine, monkeypatch):
    monkeypatch.setattr(generator_module, "draft", lambda *_: [])
    prompts = [[*range(100, 200), row] for row in range(3, 15)]
    counts = [30] + [2] * 11
    with engine_for(llama, machine) as engine:
        passes = spy_on_passes(engine, monkeypatch)
        generated(engine, prompts, map(Sampling, counts), max_rows=4)
    assert sum(tokens for tokens, _, _ in passes) == 100 + sum(counts)
    assert len(passes) == 1 + max(counts) and max(rows for _, rows, _ in passes) == 4


def test_rows_with_the_librarys_caches_share_each_product(tiny_model, monkeypatch):
    from macft.backends.torch.kernels import quantized_matmul

    heights = []
    multiply = quantized_matmul.multiply
    with engine_for(tiny_model(KINDS["library caches"]), {"backend": "torch", "device": "cpu"}) as engine:
        monkeypatch.setattr(
            quantized_matmul, "multiply", lambda x, matrix: heights.append(len(x)) or multiply(x, matrix)
        )
        generated(engine, [[5]] * 6, [Sampling(1)] * 6)
    assert set(heights) == {6}


def test_the_cache_stays_within_its_room_as_rows_grow(llama, machine, monkeypatch):
    monkeypatch.setattr("macft.inference.generation.scheduler._RESERVED_TOKENS", 1)
    prompts = [[row] * 55 for row in range(3, 9)]
    samplings = [Sampling(16)] * 6
    with engine_for(llama, machine) as engine:
        expected = generated(engine, prompts, samplings)
        budget = Generator(engine).cache_budget
        passes = spy_on_passes(engine, monkeypatch)
        spare = int(budget.size(6, 64) / 0.6) + 1
        assert generated(engine, prompts, samplings, free_bytes=spare) == expected
    shapes = {shape for _, _, shape in passes}
    assert (6, 64) in shapes and max(budget.size(*shape) for shape in shapes) <= budget.size(6, 64)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "nemotron_h", "lfm2"])
def test_the_planner_counts_what_the_cache_holds(family, tiny_model, machine):
    with engine_for(tiny_model(family), machine) as engine:
        generator = Generator(engine)
        for row in range(4):
            generator.add(Completion([5 + row] * 100, (), Sampling(9)))
        for _ in range(3):
            generator.step()
        slots = generator._slots
        budget = generator.cache_budget
        keys = sum(array.nbytes for layer in slots.keys_and_values.values() for array in layer)
        states = sum(array.nbytes for layer in slots.states.values() for array in layer)
    assert keys == 4 * 128 * budget.token_bytes and states <= 4 * budget.row_bytes


def test_running_out_of_memory_takes_fewer_rows_and_changes_no_answer(llama, machine, monkeypatch, capsys):
    prompts, counts = random_rows(1)
    with engine_for(llama, machine) as engine:
        expected = generated(engine, prompts, map(Sampling, counts))
        before = engine.runtime
        passes = spy_on_passes(engine, monkeypatch)
        monkeypatch.setattr(engine.model_runner, "peak_memory", lambda: (passes.pop()[1] > 2) << 60 if passes else 0)
        assert generated(engine, prompts, map(Sampling, counts)) == expected and engine.runtime == before
    assert "fewer rows at a time" in capsys.readouterr().err


def test_adapters_of_other_shapes_take_turns_on_one_base(llama, machine):
    sources = [oracle.random_source(llama), oracle.random_source(llama, rank=2, layers=1, targets=["v_proj"], alpha=90)]
    sources.append(replace(sources[0], adapter=sources[0].adapter.without_block_changes()))
    prompts, counts = random_rows(0, 2)
    expected = []
    for source in sources:
        with closing(load_engine(source, Machine(**machine))) as engine:
            expected.append(generated(engine, prompts, map(Sampling, counts)))
    assert len(set(map(str, expected))) == 3
    with closing(load_engine(sources[0], Machine(**machine), sources[1:])) as engine:
        for index in (1, 2, 0, 1):
            engine.use_adapter(sources[index].adapter)
            assert generated(engine, prompts, map(Sampling, counts)) == expected[index]


def pieces_of(llama, text, **settings):
    tokenizer = open_model(str(llama)).tokenizer
    answer = TextCompletion([0], {2}, Sampling(**settings), tokenizer)
    texts = [""]
    for token in [*tokenizer.encode([text])[0], 2]:
        answer.add(token, 999)
        texts.append(answer.text)
        if answer.finish_reason:
            break
    assert all(later.startswith(earlier) for earlier, later in zip(texts, texts[1:]))  # noqa: RUF007
    return list(dict.fromkeys(texts))[1:], answer.finish_reason


def test_text_comes_in_whole_characters_and_never_shows_part_of_a_stop_string(llama):
    assert pieces_of(llama, "é🙂") == (["é", "é🙂"], "stop")
    assert pieces_of(llama, "#1#2##3###4", stop=("###", "4"))[0][-1] == "#1#2##3"
    assert pieces_of(llama, "#1##", stop=("###",))[0][-1] == "#1##"
    assert pieces_of(llama, "the sea and the sun", stop=("sun", "a an"))[0][-1] == "the se"
    assert pieces_of(llama, "#1#2", stop=("#3",), max_tokens=3) == (["#1", "#1#"], "length")


def test_generate_all_gives_what_generate_does(llama, machine):
    model = macft.load(llama, machine=machine)
    prompts = ["Hi", [{"role": "user", "content": "Tell me of the sea"}], "Hi"]
    for options in ({}, {"temperature": 0.9, "seed": 3, "top_k": 50, "top_p": 0.9, "stop": "e"}):
        alone = [model.generate(prompt, max_tokens=7, **options) for prompt in prompts]
        assert model.generate_all(iter(prompts), max_tokens=7, **options) == alone
    assert model.generate_all([]) == []
    with pytest.raises(macft.MacftError, match="Prompt 2: The prompt has"):
        model.generate_all(["Hi", "é " * 2000])
    with pytest.raises(macft.MacftError, match="a list of prompts"):
        model.generate_all("Hi")


def test_a_table_is_no_list_of_prompts(llama):
    with pytest.raises(macft.MacftError, match="one of its columns"):
        macft.load(llama).generate_all({"prompt": ["Hi"]}, stop=None)


def test_a_column_of_hardware_named_tools_and_the_tools_file_come_to_no_harm(llama, tmp_path):
    (tmp_path / "jobs.csv").write_text("prompt,tools\nFix a tap,wrench\nSay hi,\n")
    tools = '[{"name": "tide"}]'
    (tmp_path / "tools.jsonl").write_text(tools)
    words = ["generate", llama, "--data", "jobs.csv", "--max-tokens", 2]
    assert len(runs.macft_cli(*words, "--json").json["answers"]) == 2
    assert runs.macft_cli(*words, "--tools", "tools.jsonl", "--out", "tools.jsonl", "--overwrite").status == 2
    assert (tmp_path / "tools.jsonl").read_text() == tools


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3n_text"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_drafts_save_passes_and_change_no_answer(family, temperature, tiny_model, machine, monkeypatch):
    prompt = random_rows(1)[0][1]
    sampling = Sampling(40, temperature, 3)
    with engine_for(tiny_model(family), machine) as engine:
        monkeypatch.setattr(generator_module, "draft", lambda *_: [])
        (plain,) = generated(engine, [prompt], [sampling])

        def partly_right(tokens, most):
            right = plain[len(tokens) - len(prompt) :][: len(tokens) % 4]
            return [*right, 3, 4][:most]

        monkeypatch.setattr(generator_module, "draft", partly_right)
        passes = spy_on_passes(engine, monkeypatch)
        assert generated(engine, [prompt], [sampling]) == [plain] and len(passes) < 30


def test_a_draft_that_is_not_finite_is_no_error(llama, machine, monkeypatch):
    with engine_for(llama, machine) as engine:
        plain = generated(engine, [[5, 6, 7]], [Sampling(6)])
        run = engine.model_runner.next_tokens

        def spoiled(batch, decoding, sampling_inputs):
            return (
                run(batch, decoding, sampling_inputs)[: 1 if decoding.drafted else None]
                + [NOT_FINITE] * decoding.drafted
            )

        monkeypatch.setattr(generator_module, "draft", lambda *_: [3])
        monkeypatch.setattr(engine.model_runner, "next_tokens", spoiled)
        assert generated(engine, [[5, 6, 7]], [Sampling(6)]) == plain


@pytest.mark.parametrize(
    ("tokens", "most", "drafted"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], 9, [3, 4, 5, 6]),
        ([1, 2, 3, 4, 1, 2], 1, [3]),
        ([7, 1, 2, 3, 8, 1, 2, 4, 7, 1, 2], 2, [3, 8]),
        ([1, 2, 3, 1, 2, 4, 1, 2], 1, [4]),
        ([1, 2, 3, 4, 2], 9, []),
        ([1, 2, 3, 1, 2], 0, []),
    ],
)
def test_a_draft_is_what_followed_the_same_tokens_before(tokens, most, drafted):
    assert draft(tokens, most) == drafted

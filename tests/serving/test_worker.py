"""How the thread that holds the model shares itself among requests."""

import asyncio
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import macft
from macft.adapters.source import open_source
from macft.errors import MacftError
from macft.inference.loading import load_engine
from macft.inference.session import InferenceSession
from macft.recipe import Machine
from macft.serving import worker as worker_module
from macft.serving.jobs import GenerationJob
from macft.serving.schemas import CompletionBody, EmbeddingsBody
from macft.serving.sources import open_sources
from macft.serving.texts_job import TextsJob
from macft.serving.worker import Worker
from tests.support import oracle, tiny
from tests.support.sentence_models import with_old_files


def make_job(job_type, body):
    """Returns a job that keeps what it publishes in `job.state`, and so needs no HTTP thread."""

    async def in_event_loop():
        job = job_type(body, "127.0.0.1")
        job.publish = lambda state, is_last: setattr(job, "state", state)
        return job

    return asyncio.run(in_event_loop())


@pytest.fixture
def session(llama):
    with closing(InferenceSession(open_source(str(llama)), Machine(), {})) as llama_session:
        yield llama_session


@pytest.fixture
def worker(session):
    return Worker(session.engine, {"m": session}, has_lm_head=True)


def test_many_texts_hold_up_no_other_request_and_end_when_their_client_leaves(worker):
    many = make_job(TextsJob, EmbeddingsBody(model="m", input=["sea"] * 500))
    one = make_job(TextsJob, EmbeddingsBody(model="m", input=["sea"]))
    worker.submit(many)
    worker.take_a_turn()
    worker.submit(one)
    worker.take_a_turn()
    num_done = len(many.results)
    assert len(one.state) == 1 and 0 < num_done < 100
    many.is_abandoned = True
    worker.take_a_turn()
    assert len(many.results) == num_done


def test_a_prompt_too_long_for_the_memory_is_refused_and_lean_settings_do_not_last(session, worker):
    engine = session.engine
    usual_runtime = engine.runtime
    generator = worker._generation_queues[session].generator
    generator.cache_budget = replace(
        generator.cache_budget, free_bytes=generator.cache_budget.size_alone(99), max_rows=1
    )
    engine._configure(replace(usual_runtime, micro_batch_tokens=16))
    job = make_job(GenerationJob, CompletionBody(model="m", prompt=[5] * 200))
    worker.submit(job)
    worker.take_a_turn()
    assert job.state.status == 400 and "more memory" in str(job.state.body)
    worker.take_a_turn()
    assert engine.runtime == usual_runtime and generator.cache_budget.max_rows > 1


@pytest.mark.parametrize(
    ("error", "message"),
    [(MacftError("Out of memory."), "Out of memory."), (RuntimeError("in /home/someone"), "Internal error")],
)
def test_a_failure_to_load_an_adapter_ends_its_request_and_not_the_server(error, message, session, worker, monkeypatch):
    def fail(_):
        raise error

    body = CompletionBody(model="m", prompt=[5, 6], max_tokens=1)
    failed = make_job(GenerationJob, body)
    with monkeypatch.context() as patch:
        patch.setattr(session.engine, "use_adapter", fail)
        worker.submit(failed)
        worker.take_a_turn()
    assert failed.state.status == 500
    assert message in str(failed.state.body) and "/home/someone" not in str(failed.state.body)

    later = make_job(GenerationJob, body)
    worker.submit(later)
    worker.take_a_turn()
    assert later.state[0].finish_reason


@contextmanager
def worker_for(sources, monkeypatch):
    """Yields a worker, and the number of tokens in each of its passes so far, by which it also tells the time."""
    machine = Machine(backend="torch", device="cpu")
    first, *others = sources.values()
    with closing(load_engine(first, machine, others)) as engine:
        passes = []
        infer_hidden = engine.model_runner._infer_hidden
        forward = engine.model_runner.forward

        def counted_decoding(batch, *rest):
            passes.append(len(batch.embedding_indices))
            return infer_hidden(batch, *rest)

        def counted_forward(batches, *rest):
            passes.extend(len(batch.embedding_indices) for batch in batches)
            return forward(batches, *rest)

        monkeypatch.setattr(engine.model_runner, "_infer_hidden", counted_decoding)
        monkeypatch.setattr(engine.model_runner, "forward", counted_forward)
        clock = SimpleNamespace(perf_counter=lambda: sum(passes) / 1000, monotonic=lambda: 0)
        monkeypatch.setattr(worker_module, "time", clock)
        sessions = {name: InferenceSession(source, machine, {}, engine) for name, source in sources.items()}
        yield Worker(engine, sessions, has_lm_head=True), passes


def submit(worker, body):
    job = make_job(GenerationJob if isinstance(body, CompletionBody) else TextsJob, body)
    worker.submit(job)
    return job


def finish(worker, *jobs):
    while not all(hasattr(job, "state") for job in jobs):
        worker.take_a_turn()
    assert all(isinstance(job.state, list) for job in jobs)


def long_texts():
    random = np.random.default_rng(0)
    return ["".join(random.choice(list("0123456789"), 200)) for _ in range(64)]


LONG = {
    "prompts": lambda: [CompletionBody(model="a", prompt=long_texts(), max_tokens=2)],
    "requests": lambda: [CompletionBody(model="a", prompt=text, max_tokens=2) for text in long_texts()],
    "texts": lambda: [EmbeddingsBody(model="a", input=long_texts())],
    "requests of texts": lambda: [EmbeddingsBody(model="a", input=text) for text in long_texts()],
}
SHORT = {
    "prompt": CompletionBody(model="a", prompt="Hi there", max_tokens=1),
    "other adapter": CompletionBody(model="b", prompt="Hi there", max_tokens=1),
    "text": EmbeddingsBody(model="a", input="Hi there"),
}


@pytest.mark.parametrize("short", SHORT)
@pytest.mark.parametrize("long", LONG)
def test_a_short_request_waits_under_a_tenth_of_the_time_of_64_long_ones(long, short, llama, monkeypatch):
    sources = {"a": oracle.random_source(llama), "b": oracle.random_source(llama, rank=2)}
    with worker_for(sources, monkeypatch) as (worker, passes):
        for body in LONG[long]():
            submit(worker, body)
        worker.take_a_turn()  # This counts as waiting, since at worst the request arrives just as a turn begins.
        finish(worker, submit(worker, SHORT[short]))
    assert sum(passes) < 64 * 200 / 10


def test_a_user_with_one_request_gets_as_many_texts_done_as_one_with_many(llama, monkeypatch):
    with worker_for({"a": oracle.random_source(llama)}, monkeypatch) as (worker, _):
        many = [submit(worker, EmbeddingsBody(model="a", input=text, user="many")) for text in long_texts()]
        finish(worker, submit(worker, EmbeddingsBody(model="a", input=long_texts()[:6], user="one")))
    assert 4 <= sum(len(job.results) for job in many) <= 9


@pytest.mark.slow_except("mixed")
@pytest.mark.parametrize("case", ["mixed", "no memory", "experts", "library caches"])
def test_adapters_share_passes_where_they_can_and_else_take_turns(case, tiny_model, monkeypatch):
    folder = tiny_model({"experts": "qwen3_moe", "library caches": "glm4_moe_lite"}.get(case, "llama"))
    sources = {
        "a": oracle.random_source(folder, alpha=30),
        "b": oracle.random_source(folder, rank=2, alpha=30, experts=case == "experts"),
    }
    if case == "no memory":
        monkeypatch.setattr("macft.serving.generation_queue._MAX_SHARE_FOR_STACK", 0)
    prompt = list(range(3, tiny.VOCABULARY, 99))
    bodies = [CompletionBody(model=name, prompt=prompt, max_tokens=12, temperature=1, seed=0) for name in sources]
    with worker_for(sources, monkeypatch) as (worker, passes):
        alone = []
        for body in bodies:
            alone.append(submit(worker, body))
            finish(worker, alone[-1])
        passes.clear()
        together = [submit(worker, body) for body in bodies]
        finish(worker, together[0])
        assert len(together[1].completions[0].generated) >= 4
        finish(worker, together[1])
    assert [job.state for job in together] == [job.state for job in alone] and alone[0].state != alone[1].state
    assert len(passes) == (12 if case == "mixed" else 24)


def test_an_adapter_that_fails_to_load_spares_the_others_in_its_batch(llama, monkeypatch):
    sources = {"a": oracle.random_source(llama), "b": oracle.random_source(llama, rank=2)}
    with worker_for(sources, monkeypatch) as (worker, _):
        monkeypatch.setattr(worker._engine.model_runner, "_upload_adapter", lambda _: 1 / 0)
        spared, failed = (submit(worker, CompletionBody(model=name, prompt=[5], max_tokens=2)) for name in sources)
        finish(worker, spared)
    assert failed.state.status == 500


def test_a_request_that_runs_out_of_memory_spares_the_others(llama, monkeypatch):
    sources = {"a": oracle.random_source(llama), "b": oracle.random_source(llama, rank=2)}
    body = CompletionBody(model="a", prompt=[5, 6], max_tokens=20, temperature=1, seed=0)
    with worker_for(sources, monkeypatch) as (worker, _):
        alone = submit(worker, body)
        finish(worker, alone)
        next_tokens = worker._engine.model_runner.next_tokens

        def with_memory_for_40_tokens(batch, *rest):
            if batch.position_ids.max() >= 40:
                raise MemoryError("no space")
            return next_tokens(batch, *rest)

        monkeypatch.setattr(worker._engine.model_runner, "next_tokens", with_memory_for_40_tokens)
        monkeypatch.setattr(worker._engine, "_leaner", lambda _: None)
        failed = submit(worker, CompletionBody(model="b", prompt=[5] * 39, max_tokens=9, user="long"))
        spared = [submit(worker, body) for _ in range(8)]
        while not hasattr(failed, "state"):
            worker.take_a_turn()
        assert not hasattr(spared[-1], "state")
        finish(worker, *spared)
    assert failed.state.status == 500 and "Out of memory" in str(failed.state.body)
    assert [job.state for job in spared] == [alone.state] * 8


def test_an_embedding_model_gives_each_request_its_own_prompt_and_cuts_long_texts(tiny_model, tmp_path):
    texts = ["The Sea", "a rope", "the tide turns at dawn, " * 30]
    base = with_old_files(
        tiny_model("bert"), tmp_path / "model", prompts={"prompts": {"query": "Query: ", "topic": "Topic: "}}
    )
    sources = open_sources([str(oracle.saved(oracle.random_source(base), tmp_path / "other"))], None)
    with closing(InferenceSession(sources["base"], Machine(), {})) as session:
        worker = Worker(session.engine, {"base": session}, has_lm_head=False)
        names = ["query", None, "topic", "querry"]
        jobs = [make_job(TextsJob, EmbeddingsBody(model="base", input=texts, prompt_name=name)) for name in names]
        for job in jobs:
            worker.submit(job)
        worker.take_a_turn()
    model = macft.load(base)
    for job, name in zip(jobs, names[:3]):
        np.testing.assert_allclose(job.state, model.embed(texts, prompt_name=name), atol=1e-5)
        assert job.is_truncated == [False, False, True] and job.lengths[2] == 40
    assert jobs[3].state.status == 400

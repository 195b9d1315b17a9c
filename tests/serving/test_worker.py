"""How the thread that holds the model shares itself among requests."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest

from macft.adapters.source import open_source
from macft.errors import MacftError
from macft.inference.session import InferenceSession
from macft.recipe import Machine
from macft.serving.jobs import GenerationJob, TextsJob
from macft.serving.schemas import CompletionBody, EmbeddingsBody
from macft.serving.worker import Worker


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

"""How the one thread shares itself among requests."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest

from macft.adapters.source import open_source
from macft.inference.runner import Runner
from macft.recipe import Machine
from macft.serving import bodies
from macft.serving.jobs import GenerationJob, TextsJob
from macft.serving.worker import Worker


def job_of(kind, body):
    async def made():
        job = kind(body)
        job.publish = lambda state, is_last: setattr(job, "state", state)
        return job

    return asyncio.run(made())


@pytest.fixture
def runner(llama):
    with closing(Runner(open_source(str(llama)), Machine(), {})) as found:
        yield found


def test_many_texts_hold_up_no_other_request_and_end_when_their_client_leaves(runner):
    worker = Worker(runner.engine, {"m": runner}, writes=True)
    many, one = (job_of(TextsJob, bodies.Embeddings(model="m", input=["sea"] * count)) for count in (500, 1))
    worker.submit(many)
    worker.take_a_turn()
    worker.submit(one)
    worker.take_a_turn()
    assert len(one.state) == 1 and 0 < (done := len(many.results)) < 100
    many.is_abandoned = True
    worker.take_a_turn()
    assert len(many.results) == done


def test_a_prompt_too_long_for_the_memory_is_refused_and_lean_settings_do_not_last(runner):
    engine, usual = runner.engine, runner.engine.runtime
    worker = Worker(engine, {"m": runner}, writes=True)
    (generator,) = worker._generators.values()
    generator.room = replace(generator.room, spare_bytes=generator.room.size_alone(99), most_rows=1)
    engine.runtime = replace(usual, micro_batch_tokens=16)
    worker.submit(job := job_of(GenerationJob, bodies.Completion(model="m", prompt=[5] * 200)))
    worker.take_a_turn()
    assert job.state.status == 400 and "more memory" in str(job.state.body)
    worker.take_a_turn()
    assert engine.runtime == usual and generator.room.most_rows > 1

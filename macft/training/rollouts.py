"""A GRPO step's examples: answers drawn from the model as it stands, and their rewards."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from macft.backends.sampling import Sampling
from macft.data.batching.objectives import Objective
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.inference.answers import Answer, in_order
from macft.inference.engine import Engine
from macft.inference.runner import Runner
from macft.inference.scoring import agreed, as_attempt
from macft.tasks.grpo import GroupRelative
from macft.tasks.questions import question_of
from macft.tasks.task import Task, trained_tokens
from macft.tasks.user_functions import TrainerState
from macft.training.session import Session


@dataclass(frozen=True)
class StepWork:
    task: Task
    examples: Examples
    indices: list[int]
    """Those that have a gradient."""
    record: dict[str, Any] = field(default_factory=dict)
    """For the step's line of metrics.jsonl."""


def roll_out(session: Session, number: int, indices: list[int]) -> StepWork:
    """Each rank answers its share of the prompts, and all get the same work."""
    settings, engine, task = session.setup.recipe.train, session.engine, session.setup.dataset.task
    assert isinstance(task, GroupRelative)
    runner, group, size = session.runner, engine.group, settings.group_size
    questions = [question_of(session.train, index, runner.source.model.tokenizer, session.rows) for index in indices]
    mine = [(place, member) for place in range(group.rank, len(indices), group.size) for member in range(size)]
    # For each answer: its reward, whether it was cut off, its length and its tokens. float32 holds those exactly.
    table = np.zeros((len(indices), size, 3 + min(settings.max_new_tokens, engine.architecture.context)), np.float32)
    with agreed(group):
        begun = (_answer(runner, session, questions[place].prompt, number, indices[place], n) for place, n in mine)
        answers = list(in_order(engine, begun))
        attempts = [as_attempt(runner, questions[place], answer) for (place, _), answer in zip(mine, answers)]
        scores = session.scorers["reward"].scores(attempts, TrainerState(number - 1, session.setup.steps))
    for (place, member), answer, attempt, score in zip(mine, answers, attempts, scores):
        length = len(attempt.token_ids)
        table[place, member, : 3 + length] = [score, answer.stop_token is None, length, *attempt.token_ids]
    table, builder = group.sum(table), ExampleBuilder()
    for index, question, completions in zip(indices, questions, table[:, :, 2:].astype(int).tolist()):
        for length, *tokens in completions:
            builder.add(
                index, Tokens(question.prompt + tokens[:length], bytearray(len(question.prompt)) + b"\1" * length)
            )
    examples, rewards = builder.build(), table[:, :, 0].astype(float)
    task, trained = task.rewarded(rewards)
    record = {
        "reward": float(rewards.mean()),
        "reward_std": float(rewards.std(axis=1, ddof=1).mean()),
        "answer_tokens": float(table[:, :, 2].mean()),
        "cut_answers": int(table[:, :, 1].sum()),
        "equal_groups": int(np.count_nonzero(np.ptp(rewards, axis=1) == 0)),
    }
    if task.beta:
        with engine.with_weights(session.source.adapter.tensors):
            task = with_reference(task, engine, examples)
    return StepWork(task, examples, trained, record)


def with_reference(task: GroupRelative, engine: Engine, examples: Examples) -> GroupRelative:
    """For this rank's answers, from the engine's model, which must be the one that the run began with."""
    mine = engine.my_part(examples, range(len(examples)))

    def objective(part: list[int], size: int) -> Objective:
        return task.objective(examples, part, part, size)

    def score() -> dict[int, np.ndarray]:
        found: dict[int, np.ndarray] = {}
        for part, values in engine.outputs(examples, mine, task.shift, "score", objective):
            ends = np.cumsum([len(tokens) for tokens in trained_tokens(examples, part)])
            found |= dict(zip(part, np.split(values, ends[:-1])))
        return found

    return replace(task, reference=engine.guarded(score))


def _answer(runner: Runner, session: Session, prompt: list[int], *place: int) -> Answer:
    """Its noise follows from the seed, the step, the row and its place in the group, and so survives a resume."""
    recipe = session.setup.recipe
    seed = int(np.random.SeedSequence([recipe.seed, *place]).generate_state(1, np.uint64)[0])
    return runner.answer(prompt, Sampling(recipe.train.max_new_tokens, recipe.train.temperature, seed))

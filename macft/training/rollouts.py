"""What a task may ask of the trainer in a step: completions from the model, and scores from the starting model."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from macft.backends.decoding.sampling import Sampling
from macft.data.batching.objectives import Objective
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.inference.answers import Answer, in_order
from macft.inference.scoring import agreed, as_attempt
from macft.runtime.engine import Engine
from macft.tasks.questions import Question, question_of
from macft.tasks.task import Rollouts, Task, target_tokens
from macft.tasks.user_functions import TrainerState
from macft.training.session import Session

# The columns of the table in which the ranks share their completions. float32 holds token ids exactly.
_REWARD, _IS_TRUNCATED, _LENGTH, _FIRST_TOKEN = range(4)


@dataclass(frozen=True)
class TrainerStep:
    """The `StepContext` of one step."""

    session: Session
    number: int

    @property
    def examples(self) -> Examples:
        return self.session.train

    @property
    def model(self) -> Engine:
        return self.session.engine

    def roll_out(self, indices: list[int]) -> Rollouts:
        """Each rank samples for its share of the prompts, and all get the same result."""
        session = self.session
        tokenizer = session.source.model.tokenizer
        questions = [question_of(session.train, index, tokenizer, session.rows) for index in indices]
        table = session.engine.group.all_reduce(self._sample_share(indices, questions))
        builder = ExampleBuilder()
        for index, question, group in zip(indices, questions, table):
            for row in group:
                length = int(row[_LENGTH])
                completion = row[_FIRST_TOKEN : _FIRST_TOKEN + length].astype(int).tolist()
                loss_mask = bytearray(len(question.prompt)) + b"\1" * length
                builder.add(index, Tokens(question.prompt + completion, loss_mask))
        return Rollouts(builder.build(), table[:, :, _REWARD].astype(float), table[:, :, _IS_TRUNCATED] > 0)

    def reference_log_probs(self, task: Task, examples: Examples) -> Mapping[int, np.ndarray]:
        with self.model.with_weights(self.session.source.adapter.tensors):
            return token_log_probs(self.model, task, examples)

    def _sample_share(self, indices: list[int], questions: list[Question]) -> np.ndarray:
        """[prompts, completions, columns], with zeros for the other ranks' prompts."""
        session = self.session
        settings = session.setup.recipe.train
        group = session.engine.group
        my_prompts = range(group.rank, len(indices), group.size)
        places = [(prompt, member) for prompt in my_prompts for member in range(settings.group_size)]
        with agreed(group):
            begun = (self._begin(questions[prompt], indices[prompt], member) for prompt, member in places)
            answers = list(in_order(session.engine, begun))
            attempts = [
                as_attempt(session.runner, questions[prompt], answer) for (prompt, _), answer in zip(places, answers)
            ]
            rewards = session.scorers["reward"].scores(attempts, TrainerState(self.number - 1, session.setup.steps))
        most_tokens = min(settings.max_new_tokens, session.engine.architecture.context)
        table = np.zeros((len(indices), settings.group_size, _FIRST_TOKEN + most_tokens), np.float32)
        for place, answer, attempt, reward in zip(places, answers, attempts, rewards):
            row = [reward, answer.stop_token is None, len(attempt.token_ids), *attempt.token_ids]
            table[place][: len(row)] = row
        return table

    def _begin(self, question: Question, index: int, member: int) -> Answer:
        """Its noise follows from the seed, the step, the row and its place in the group, and so survives a resume."""
        recipe = self.session.setup.recipe
        entropy = np.random.SeedSequence([recipe.seed, self.number, index, member])
        seed = int(entropy.generate_state(1, np.uint64)[0])
        sampling = Sampling(recipe.train.max_new_tokens, recipe.train.temperature, seed)
        return self.session.runner.answer(question.prompt, sampling)


def token_log_probs(engine: Engine, task: Task, examples: Examples) -> dict[int, np.ndarray]:
    """By example, for this rank's: the log-probability at each of its loss positions."""
    my_examples = engine.my_part(examples, range(len(examples)))

    def objective(part: list[int], size: int) -> Objective:
        return task.objective(examples, part, part, size)

    def score() -> dict[int, np.ndarray]:
        by_example: dict[int, np.ndarray] = {}
        for part, log_probs in engine.outputs(examples, my_examples, task.shift, "score", objective):
            ends = np.cumsum([len(tokens) for tokens in target_tokens(examples, part)])
            by_example.update(zip(part, np.split(log_probs, ends[:-1])))
        return by_example

    return engine.guarded(score)

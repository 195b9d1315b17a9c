"""Lets the task put a step's batch together, with completions sampled from the model if it trains on those."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from macft.backends.decoding.sampling import Sampling
from macft.data.batching.bundles import places_within
from macft.data.examples import ExampleBuilder, Examples
from macft.inference.evaluation.scoring import as_attempt, scorer_failures_shared
from macft.inference.generation.completions import TextCompletion
from macft.inference.generation.generator import generate_in_order
from macft.runtime.engine import Engine
from macft.tasks.common.loss_positions import target_tokens
from macft.tasks.scoring.generation_prompts import Question, question_of
from macft.tasks.scoring.user_functions import TrainingProgress
from macft.tasks.task import Rollouts, StepBatch, Task
from macft.training.training_run import TrainingRun

# The columns of the table in which the ranks share their completions. float32 holds token ids exactly.
_REWARD = 0
_IS_TRUNCATED = 1
_LENGTH = 2
_FIRST_TOKEN = 3


def step_batch(run: TrainingRun, step: int) -> StepBatch:
    """Returns what a step trains on. For most tasks, it is simply the next examples in the data order."""
    indices = run.setup.order.step(step)
    return run.task.step_batch(_TrainerStepContext(run, step), indices)


@dataclass(frozen=True)
class _TrainerStepContext:
    """Implements `StepContext`, which is all that a task may ask of the trainer."""

    run: TrainingRun
    step: int

    @property
    def examples(self) -> Examples:
        return self.run.train_examples

    @property
    def model(self) -> Engine:
        return self.run.engine

    def roll_out(self, indices: list[int]) -> Rollouts:
        """Samples and rewards completions. Each rank takes a share of the prompts, and all get the same result."""
        run = self.run
        tokenizer = run.source.model.tokenizer
        questions = [question_of(run.train_examples, index, tokenizer, run.setup.source_rows) for index in indices]
        table = run.engine.process_group.all_reduce(self._sample_local_share(indices, questions))

        builder = ExampleBuilder()
        for index, question, group in zip(indices, questions, table):
            for row in group:
                length = int(row[_LENGTH])
                completion = row[_FIRST_TOKEN : _FIRST_TOKEN + length].astype(int).tolist()
                builder.add(index, question.followed_by(completion))
        rewards = table[:, :, _REWARD].astype(float)
        is_truncated = table[:, :, _IS_TRUNCATED] > 0
        return Rollouts(builder.build(), rewards, is_truncated)

    def reference_log_probs(self, task: Task, examples: Examples) -> Mapping[int, np.ndarray]:
        """Returns `token_log_probs` under the initial weights."""
        with self.model.with_weights(self.run.source.adapter.tensors):
            return token_log_probs(self.model, task, examples)

    def _sample_local_share(self, indices: list[int], questions: list[Question]) -> np.ndarray:
        """Returns the table of completions, (prompts, group_size, columns), with zeros for other ranks' prompts."""
        run = self.run
        settings = run.recipe.train
        process_group = run.engine.process_group
        local_prompts = range(process_group.rank, len(indices), process_group.size)
        slots = [(prompt, sample) for prompt in local_prompts for sample in range(settings.group_size)]

        # A prompt that the step has twice, by its repeat, gets other completions the second time.
        first_samples = (places_within(np.array(indices)) * settings.group_size).tolist()

        with scorer_failures_shared(process_group):
            requests = (
                self._start_completion(questions[prompt], indices[prompt], first_samples[prompt] + sample)
                for prompt, sample in slots
            )
            completions = list(generate_in_order(run.engine, requests))
            attempts = []
            for (prompt, _), completion in zip(slots, completions):
                attempts.append(as_attempt(run.inference_session, questions[prompt], completion))
            progress = TrainingProgress(self.step - 1, run.setup.steps)
            rewards = run.scorers["reward"].scores(attempts, progress)

        max_length = min(settings.max_new_tokens, run.engine.spec.max_position_embeddings)
        table = np.zeros((len(indices), settings.group_size, _FIRST_TOKEN + max_length), np.float32)
        for slot, completion, attempt, reward in zip(slots, completions, attempts, rewards):
            length = len(attempt.token_ids)
            row = table[slot]
            row[_REWARD] = reward
            row[_IS_TRUNCATED] = completion.stop_token is None
            row[_LENGTH] = length
            row[_FIRST_TOKEN : _FIRST_TOKEN + length] = attempt.token_ids
        return table

    def _start_completion(self, question: Question, index: int, sample: int) -> TextCompletion:
        """Seeds a completion by the step, the example and its place in the group, so that a resume repeats it."""
        recipe = self.run.recipe
        entropy = np.random.SeedSequence([recipe.seed, self.step, index, sample])
        seed = int(entropy.generate_state(1, np.uint64)[0])
        sampling = Sampling(recipe.train.max_new_tokens, recipe.train.temperature, seed)
        return self.run.inference_session.new_completion(question.prompt, sampling, question.images)


def token_log_probs(engine: Engine, task: Task, examples: Examples) -> dict[int, np.ndarray]:
    """Returns, for each of this rank's examples, the log-probabilities of its targets: (loss_positions,)."""
    local_indices = engine.local_indices(examples, range(len(examples)))

    def compute() -> dict[int, np.ndarray]:
        log_probs_by_example: dict[int, np.ndarray] = {}
        for indices, log_probs in engine.task_outputs(task, examples, local_indices):
            ends = np.cumsum([len(tokens) for tokens in target_tokens(examples, indices)])
            log_probs_by_example.update(zip(indices, np.split(log_probs, ends[:-1])))
        return log_probs_by_example

    return engine.retry_on_oom(compute)

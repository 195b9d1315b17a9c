"""Knowledge distillation (Hinton et al., 2015): the KL divergence from a teacher, over its top tokens and the rest.

The teacher runs before training, in `inference/teacher/`. It answers the rows that have no answer, and leaves its top
tokens in `Examples.teacher_logits`.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from macft.data.batching.objectives import KlDivergence
from macft.data.examples import Examples
from macft.data.reading.rows import Row
from macft.errors import MacftError
from macft.recipe import Recipe
from macft.tasks.common.loss_positions import target_counts
from macft.tasks.common.row_reader import RowReader
from macft.tasks.common.unanswered import read_with_unanswered
from macft.tasks.metrics.confidence_intervals import Jackknife
from macft.tasks.sft import Supervised
from macft.tasks.task import ExampleMetrics, ScoringModel, rows_from_columns


class Distill(Supervised):
    """Minimises the mean KL divergence from the teacher at a step's loss positions, which are SFT's.

    Its scores are (examples, 2): sums over each example's loss positions, of the KL divergence and of whether the two
    models have the same top token. Examples that have no teacher's logits are scored as SFT scores them.
    """

    name = "distill"
    description = "distillation from a teacher"
    inferred_from = None
    metric_names = ("loss", "agreement")
    has_teacher = True
    takes_replay = False

    @classmethod
    def check_recipe(cls, recipe: Recipe) -> None:
        super().check_recipe(recipe)
        if recipe.train.temperature != 1:
            raise MacftError("train.temperature applies to task=grpo only. Distillation softens neither model.")

    @classmethod
    def read_split(cls, reader: RowReader, sample: list[Row], rows: Iterable[Row]) -> Examples:
        # A teacher gives an image other tokens than the student does, so their positions would not line up.
        reader.refuses_images_for = f"task={cls.name}"
        return read_with_unanswered(reader, sample, rows)

    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> KlDivergence:
        assert examples.teacher_logits
        positions_in_step = int(examples.teacher_logits.counts[list(step)].sum())
        return KlDivergence.from_teacher(examples.teacher_logits.read(micro_batch), 1 / positions_in_step, padded_size)

    @property
    def result_width(self) -> int:
        return len(self.metric_names)

    def results(self, examples: Examples, micro_batch: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        assert examples.teacher_logits
        teacher = examples.teacher_logits.read(micro_batch)
        log_probs, top_tokens = outputs.astype(np.float64).T
        divergences = np.maximum(0, -teacher.entropies - log_probs)  # Rounding may take one below 0.
        agreements = top_tokens == teacher.tokens[:, 0]
        counts = examples.teacher_logits.counts[list(micro_batch)]
        return np.add.reduceat(np.column_stack([divergences, agreements]), np.cumsum(counts) - counts)

    def score(self, model: ScoringModel, examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        task = self if examples.teacher_logits else Supervised()
        return model.results(task, examples, indices)

    def with_right_answers(self, examples: Examples) -> Examples:
        return self.with_loss(examples)

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        if not examples.teacher_logits:
            return super().metrics(examples, scores)
        means = scores.sum(axis=0) / np.count_nonzero(examples.loss_mask)
        return dict(zip(self.metric_names, means.tolist()))

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        if not examples.teacher_logits:
            return super().replicates(examples, scores, jackknife)
        counts = target_counts(examples)
        return {name: jackknife.means(sums, counts) for name, sums in zip(self.metric_names, scores.T)}

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[ExampleMetrics]:
        if not examples.teacher_logits:
            return super().per_example(examples, scores)
        means = scores.T / target_counts(examples)
        return rows_from_columns(dict(zip(self.metric_names, means)))

    def example_note(self, examples: Examples, index: int) -> str:
        if examples.is_unanswered is not None and examples.is_unanswered[index]:
            return "The teacher will write its answer."
        return ""

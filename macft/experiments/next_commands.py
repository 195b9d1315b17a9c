"""Suggests commands to try after a run. Each must work on that run as it is."""

from macft.convert.formats.registry import suggested_format
from macft.inference.audit import MIN_ROWS_TO_AUDIT
from macft.inference.evaluation.scoring import can_be_scored
from macft.recipe_sources import names_files
from macft.tasks.scoring.scorers import Scorer
from macft.training.training_run import TrainingRun


def next_commands(run: TrainingRun) -> list[str]:
    """Returns the commands without their `macft`. RUN stands for the run folder."""
    commands = []
    if run.source.metadata.labels:
        commands.append("predict RUN FILE")
    elif not run.source.has_lm_head:
        commands.append("embed RUN FILE --out vectors.npy")
    else:
        commands.append('generate RUN "Your prompt"')

    if run.valid_examples is not None:
        has_only_a_loss = run.task.main_metric == "loss" and not run.scorers
        if has_only_a_loss and can_be_scored(run.inference_session, run.valid_examples, Scorer("f1")):
            commands.append("eval RUN --score f1   # a lower loss does not prove that answers are right")
        commands.append("compare RUN")
    elif not run.task.samples_completions:
        # A task that samples is left out: its prompts may have no answers, and its reward's code is not stored.
        commands.append("eval RUN --data FILE")

    has_enough_rows = run.setup.dataset.row_counts["train"] >= MIN_ROWS_TO_AUDIT
    has_files = names_files(run.recipe.data.train) and (
        isinstance(run.recipe.data.valid, float) or names_files(run.recipe.data.valid)
    )
    if run.task.can_audit and has_enough_rows and has_files:
        commands.append("audit RUN   # the rows that are most likely mislabelled")

    export = f"export RUN --to {suggested_format(run.source).name} --out FOLDER"
    if run.source.has_lm_head and run.source.model.spec.family.verified:
        # It is only a hint, since a quantized export may fail its check.
        export += "   # for Ollama: --to gguf --quantize 4"
    commands.append(export)
    return commands

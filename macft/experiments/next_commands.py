"""Suggests commands to try after a run. Each must work on that run as it is."""

from macft.convert.merging import has_classifier_class
from macft.inference.scoring import can_be_scored
from macft.tasks.scoring.scorers import Scorer
from macft.training.training_run import TrainingRun


def next_commands(run: TrainingRun) -> list[str]:
    """Returns the commands without their `macft`. RUN stands for the run folder."""
    commands = []
    if run.source.metadata.labels:
        commands.append("predict RUN FILE")
    else:
        commands.append('generate RUN "Your prompt"')

    if run.valid_examples is not None:
        has_only_a_loss = run.task.main_metric == "loss" and not run.scorers
        if has_only_a_loss and can_be_scored(run.runner, run.valid_examples, Scorer("f1")):
            commands.append("eval RUN --score f1   # a lower loss does not prove that answers are right")
        commands.append("compare RUN")
    elif not run.task.samples_completions:
        # A task that samples is left out: its prompts may have no answers, and its reward's code is not stored.
        commands.append("eval RUN --data FILE")

    commands.append(f"export RUN --to {_export_format(run)} --out FOLDER")
    return commands


def _export_format(run: TrainingRun) -> str:
    """Returns the most widely usable format that this run can be exported to."""
    model = run.source.model
    if run.source.metadata.labels and not has_classifier_class(model.architecture):
        return "peft"
    only_mlx_lm_can_load_it = not model.architecture.family.verified and model.weights().is_mlx
    if only_mlx_lm_can_load_it:
        return "mlx"
    return "hf"

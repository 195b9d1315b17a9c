"""The commands to offer after a run. Each must work on that run as it is."""

from macft.convert.merging import has_classifier_class
from macft.inference.scoring import can_be_scored
from macft.tasks.scorers import Scorer
from macft.training.session import Session


def next_commands(session: Session) -> list[str]:
    """RUN stands for the run folder."""
    source, valid = session.source, session.valid
    commands = ["predict RUN FILE" if source.metadata.labels else 'generate RUN "Your prompt"']
    task = session.setup.dataset.task
    has_only_a_loss = task.main_measure == "loss" and not session.scorers
    if valid is not None and has_only_a_loss and can_be_scored(session.runner, valid, Scorer("f1")):
        commands.append("eval RUN --score f1   # a lower loss does not prove that answers are right")
    if valid is not None:
        commands.append("compare RUN")
    elif not task.samples_completions:  # Its prompts may have no answers, and its reward's code is not stored.
        commands.append("eval RUN --data FILE")
    return [*commands, f"export RUN --to {_export_format(session)} --out FOLDER"]


def _export_format(session: Session) -> str:
    source = session.source
    architecture = source.model.architecture
    if source.metadata.labels and not has_classifier_class(architecture):
        return "peft"
    is_only_mlx_lms = not architecture.family.verified and source.model.weights().is_mlx
    return "mlx" if is_only_mlx_lms else "hf"

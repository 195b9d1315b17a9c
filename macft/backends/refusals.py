"""The words in which a backend refuses a model, and the rule that every stored tensor is used."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from macft.backends.versions import newest_tested
from macft.errors import MacftError, first_line, listing
from macft.models.architecture import Architecture
from macft.notices import notice

# What macft replaces in a library's block, beside its linear layers, in the words of the refusal.
ATTENTION = "the attention function"
ACTIVATION = "the activation function"
RECURRENCE = "the function of its recurrence"
CONVOLUTION = "the layer that holds its convolution"
ROPE = "its rotary embedding"


def refusal(architecture: Architecture, backend: str, reason: str) -> MacftError:
    return MacftError(f"This {architecture.model_type} model cannot run on {backend}: {reason}.")


def not_replaced(architecture: Architecture, backend: str, part: str) -> MacftError:
    """For a library whose code goes round one of macft's replacements, and so would compute another model."""
    library, name = {"mlx": ("mlx-lm", "MLX"), "torch": ("transformers", "torch")}[backend]
    reason = f"{library} does not call {part}, which macft replaces"
    if architecture.family.verified:
        reason += f". Install a version that macft was tested with: pip install {newest_tested(library)}"
    return refusal(architecture, name, reason)


def report_unused(architecture: Architecture, backend: str, names: Collection[str]) -> None:
    if names and not architecture.family.verified:
        raise refusal(architecture, backend, f"the library has no place for its tensor {listing(names, 2)}")
    if names:
        notice(f"The model does not use these stored tensors: {listing(names, 3)}.")


@contextmanager
def library_errors(architecture: Architecture, backend: str, doing: str) -> Iterator[None]:
    """Code that nobody has tried with macft may fail in any way."""
    try:
        yield
    except (MacftError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise refusal(architecture, backend, f"{doing} failed ({first_line(error)[:200]})") from error

"""The errors with which a backend refuses a model that it cannot compute correctly."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from macft.backends.versions import newest_tested
from macft.errors import MacftError, first_line, listing
from macft.models.spec import ModelSpec
from macft.notices import notice

# What macft replaces in a library's block, beside its linear layers, in the words of the error.
ATTENTION = "the attention function"
ACTIVATION = "the activation function"
RECURRENCE = "the function of its recurrence"
CONVOLUTION = "the layer that holds its convolution"
ROPE = "its rotary embedding"

UNKNOWN_LOGIT_SCALING = "it scales or caps its logits in a way that macft does not know"
# How closely a library's logits must match macft's. It allows for bfloat16's rounding.
LOGITS_RTOL = 0.02
LOGITS_ATOL = 1e-3

_MAX_QUOTED_CHARACTERS = 200


def refusal(spec: ModelSpec, backend: str, reason: str) -> MacftError:
    """Returns the error that says why this backend cannot run the model."""
    return MacftError(f"This {spec.model_type} model cannot run on {backend}: {reason}.")


def not_replaced(spec: ModelSpec, backend: str, library: str, part: str) -> MacftError:
    """Returns the error for a library that bypasses one of macft's replacements, and so computes another model."""
    reason = f"{library} does not call {part}, which macft replaces"
    if spec.family.verified:
        reason += f". Install a version that macft was tested with: pip install {newest_tested(library)}"
    return refusal(spec, backend, reason)


def report_unused(spec: ModelSpec, backend: str, names: Collection[str]) -> None:
    """Reports stored tensors that the model has no place for. For a family that is not verified, that is an error."""
    if not names:
        return
    if not spec.family.verified:
        raise refusal(spec, backend, f"the library has no place for its tensor {listing(names, 2)}")
    notice(f"The model does not use these stored tensors: {listing(names, 3)}.")


@contextmanager
def library_errors(spec: ModelSpec, backend: str, doing: str) -> Iterator[None]:
    """Turns any failure into a refusal, since model code that nobody has tried with macft may fail in any way."""
    try:
        yield
    except (MacftError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        cause = first_line(error)[:_MAX_QUOTED_CHARACTERS]
        raise refusal(spec, backend, f"{doing} failed ({cause})") from error

"""The two JSON files of a timed run: the job that a trainer's process reads, and the result that it writes."""

from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:  # Importing macft would add to a peer's time and memory.
    from macft.recipe import Settings


class Row(TypedDict):
    """One sequence. A preference pair is two rows, the chosen one first."""

    tokens: list[int]
    trained: list[bool]
    """The loss mask."""
    label: int | None


class ImageRow(Row):
    """A question about an image. A peer tokenizes and preprocesses it with its own processor."""

    image: str
    """The image's file."""
    prompt: str
    """The rendered prompt, with one placeholder for the image."""
    completion: str
    """The answer, with its end token."""


class Step(TypedDict):
    """One optimizer step's rows, and the work that they stand for."""

    rows: list[Row]
    tokens: int
    """The tokens in all rows, without padding."""
    operations: int
    """The fewest floating-point operations that can compute the step."""


class Job(TypedDict):
    """All that a trainer needs in order to do the same work as the others."""

    mlx_names: dict[str, str]
    """mlx-lm's name for each adapted module."""
    mlx_rope: dict[str, object]
    """RoPE's settings, under the config keys that mlx-lm reads."""
    mixes_rows: bool
    """Whether a convolution or a recurrence would carry state from one packed row into the next."""
    recipe: "Settings"
    """Every setting, by dotted key."""
    model: str
    """The base model's folder."""
    adapter: str
    """The initial adapter's folder."""
    task: str
    label_count: int
    """0 unless the task is classification."""
    step_numbers: list[int]
    """Which steps of macft's data order these are: its first ones, or an evenly spaced sample of an epoch."""
    steps: list[Step]


class TrainerResult(TypedDict, total=False):
    """What one process measured. If it failed, there is only `error`."""

    ends: list[float]
    """When each step ended, in Unix time less the seconds spent paused. With --cpu-time, in the process's CPU time."""
    losses: list[float]
    peak_bytes: int
    started: float
    """When the process was launched. The parent adds it."""
    error: str

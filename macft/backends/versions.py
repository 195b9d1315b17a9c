"""The versions of the libraries: those that are installed, and those that macft's tests have passed with."""

from collections.abc import Iterable
from importlib import metadata

TESTED = {
    "mlx": ("0.32.5",),
    "mlx-lm": ("0.32.0", "0.32.2"),
    "torch": ("2.11.0", "2.13.0", "2.16.0"),
    "transformers": ("5.25.0", "5.27.1"),
}
"""Each library's tested versions, from the oldest that pyproject.toml allows to the newest."""

_PACKAGES = ("macft", "mlx", "mlx-lm", "torch", "triton", "transformers")
_KERNEL_PACKAGES = ("fla-core", "mamba-ssm", "causal-conv1d")


def library_versions() -> list[str]:
    """Returns the installed versions, for the key of a cached check or timing."""
    versions = []
    for name in (*_PACKAGES, *_KERNEL_PACKAGES):
        versions += [distribution.version for distribution in metadata.distributions(name=name)]
    return versions


def untested_versions(libraries: Iterable[str]) -> dict[str, str]:
    """Returns the installed version of each of these libraries that macft was not tested with."""
    untested = {}
    for name in libraries:
        version = metadata.version(name).partition("+")[0]  # Without the build, as in 2.13.0+cpu.
        if version not in TESTED[name]:
            untested[name] = version
    return untested


def newest_tested(name: str) -> str:
    """Returns a pip requirement for the newest tested version."""
    return f"{name}=={TESTED[name][-1]}"

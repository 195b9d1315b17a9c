"""The versions of the libraries: those that are installed, and those that macft's tests have passed with."""

from importlib import metadata

TESTED = {
    "mlx": ("0.32.5",),
    "mlx-lm": ("0.32.0", "0.32.2"),
    "torch": ("2.11.0", "2.13.0", "2.16.0"),
    "transformers": ("5.25.0", "5.27.1"),
}
"""From the oldest that pyproject.toml allows to the newest."""

_PACKAGES = ("macft", "mlx", "mlx-lm", "torch", "triton", "transformers")
_MODEL_LIBRARIES = {"mlx": ("mlx", "mlx-lm", "transformers"), "torch": ("torch", "transformers")}


def library_versions() -> list[str]:
    """What a remembered verdict holds for."""
    return [found.version for name in _PACKAGES for found in metadata.distributions(name=name)]


def untested_libraries(backend: str) -> list[str]:
    """Each library that builds this backend's model and is not at a tested version, with its version."""
    untested = []
    for name in _MODEL_LIBRARIES[backend]:
        version = metadata.version(name).partition("+")[0]  # Without the build, as in 2.13.0+cpu.
        if version not in TESTED[name]:
            untested.append(f"{name} {version}")
    return untested


def newest_tested(name: str) -> str:
    """As a requirement for pip."""
    return f"{name}=={TESTED[name][-1]}"

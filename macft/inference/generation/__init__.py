"""Text generation, with continuous batching, chunked prefill, prefix caching and speculative decoding."""

# BEGIN TEMPORARY
from macft.inference.generation.completions import Completion  # noqa: F401
from macft.inference.generation.generator import Generator  # noqa: F401

# END TEMPORARY

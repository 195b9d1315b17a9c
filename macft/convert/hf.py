"""The old home of `HfFormat`, until its callers have moved."""

from macft.convert.formats.hf import HfFormat

__all__ = ["HfFormat"]

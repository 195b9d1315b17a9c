"""The old home of `adapter_beside`, until its callers have moved."""

from macft.convert.gguf.file_names import adapter_beside

__all__ = ["adapter_beside"]

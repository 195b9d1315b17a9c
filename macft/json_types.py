"""The type of parsed JSON and YAML."""

from typing import Any, TypeAlias

JsonObject: TypeAlias = dict[str, Any]
"""An object as a file or another program gave it. Its values have no known type until the reader has checked them."""

"""The earlier names of what is in `spec.py` and `portable_configs.py`, until their users are changed."""

from macft.models.portable_configs import config_for_mlx, config_in_both_spellings
from macft.models.spec import ModelSpec, read_spec, spec_from_config

__all__ = ["Architecture", "architecture_from", "config_for_mlx", "config_in_both_spellings", "read_architecture"]

Architecture = ModelSpec
architecture_from = spec_from_config
read_architecture = read_spec

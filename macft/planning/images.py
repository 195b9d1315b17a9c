"""What a vision tower adds to a run's memory and time."""

from macft.files import MIB

RECENT_FEATURES_BYTES = 128 * MIB
"""The most that the host holds of features which are not on disk."""

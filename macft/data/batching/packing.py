# ruff: noqa
"""Old names, until their users have moved."""

from macft.data.batching.padding import COARSE
from macft.data.batching.padding import FINE
from macft.data.batching.prefix_tree import LEAST_SHARE
from macft.data.batching.prefix_tree import PrefixTree as Packed
from macft.data.batching.padding import Rounding
from macft.data.batching.prefix_tree import TokenSequence
from macft.data.batching.padding import USUAL
from macft.data.batching.prefix_tree import build_prefix_tree as pack
from macft.data.batching.padding import round_up

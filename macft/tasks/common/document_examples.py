"""Cuts a tokenized document into examples, and remembers where else it may be cut, for validation."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from macft.data.documents.document import INSIDE_CHARACTER
from macft.data.documents.passages import TokenizedDocument, choose_cuts
from macft.data.examples import Tokens
from macft.models.tokenization.tokenizer import Tokenizer
from macft.tasks.common.loss_positions import completion_tokens

EXAMPLE_START = 0
"""The level of the cut that there is already, before each example."""


@dataclass
class DocumentCuts:
    """The places at which a data set's documents may be cut."""

    levels: dict[int, np.ndarray] = field(default_factory=dict)
    """For each document's row, uint8 (tokens,): the level of a cut before each token of its examples, end to end."""
    bos: int | None = None
    """The token that opens each example. Where the tokenizer has none, an example opens with the token before it."""

    def add(self, row: int, document: TokenizedDocument, tokenizer: Tokenizer, max_length: int) -> list[Tokens]:
        """Returns a document's examples. They predict each token once, and only the last has the end token."""
        opening_tokens, _ = tokenizer.special_prefix_and_suffix
        self.bos = opening_tokens[0] if opening_tokens else None
        ids = [*opening_tokens, *document.ids.tolist(), tokenizer.eos]
        # The first token opens the first example, and all others are targets. A special token stays with its text.
        levels = np.pad(document.levels, (len(opening_tokens), 1), constant_values=INSIDE_CHARACTER)[1:]

        examples = []
        example_levels = []
        for start, end in pairwise(choose_cuts(levels, max_length - 1)):
            first_token = ids[start] if self.bos is None else self.bos
            examples.append(completion_tokens([first_token, *ids[start + 1 : end + 1]], prompt_length=1))
            example_levels += [np.array([EXAMPLE_START, INSIDE_CHARACTER], np.uint8), levels[start + 1 : end]]
        self.levels[row] = np.concatenate(example_levels)
        return examples

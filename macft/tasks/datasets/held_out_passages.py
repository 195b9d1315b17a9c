"""Chooses the validation data where there are documents, of which every one must be trained on.

A model cannot know a document that it has never seen. So questions are held out if there are any, and otherwise
passages from within the documents.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from macft.data.documents.document import ITEM, LINE, PARAGRAPH, SENTENCE
from macft.data.documents.passages import choose_cuts
from macft.data.examples import Examples, token_hash
from macft.errors import MacftError, counted
from macft.notices import notice, quiet, say
from macft.tasks.common.document_examples import DocumentCuts
from macft.tasks.datasets.validation_split import hold_out_by_source
from macft.tasks.task import TaskData

# `data.valid: auto` holds out the usual share of the tokens, or more where that gives too few passages for a verdict.
_USUAL_SHARE = 0.05
_PASSAGES_FOR_A_VERDICT = 20
_MAX_SHARE = 0.1
_MAX_PASSAGES = 2000
_MAX_SHARE_OF_A_DOCUMENT = 0.5

# A longer paragraph is cut, and a shorter passage is taken only if there are no others.
_MAX_PASSAGE_TOKENS = 256
_MIN_PASSAGE_TOKENS = 8


class _Candidate(NamedTuple):
    """A passage that may be held out, by its positions in `Examples.tokens`."""

    row: int
    start: int
    end: int
    ends_document: bool

    @property
    def length(self) -> int:
        return self.end - self.start


def hold_out_keeping_documents(
    examples: Examples, task_data: TaskData, share: float | None, seed: int
) -> tuple[Examples, Examples | None]:
    """Does what `hold_out_by_source` does, but never takes a whole document."""
    cuts = task_data.documents
    is_document = np.isin(examples.rows, list(cuts.levels))
    if not is_document.any():
        return hold_out_by_source(examples, task_data.mix, share, seed)

    held_out_rows = np.empty(0, int)
    has_validation = len(task_data.splits) > 1
    others = examples.take(~is_document)
    if len(np.unique(others.independent_units)) > 1:
        with quiet(True):  # If the other rows are too few, passages take their place.
            _, valid = hold_out_by_source(others, task_data.mix, share, seed)
        if valid is not None:
            held_out_rows = valid.rows
            has_validation |= _has_prompts(valid)

    passages = [] if has_validation else _choose_passages(examples, cuts, share, seed)
    if passages:
        say(
            f"Validation holds out {counted(len(passages), 'passage')} from within the documents. To train on every "
            "word, add questions about them, or set data.valid=none."
        )
    pieces, is_held_out = _cut_out(examples, passages, cuts.bos)
    is_held_out |= np.isin(pieces.rows, held_out_rows)
    if is_held_out.any():
        return pieces.take(~is_held_out), pieces.take(is_held_out)
    if share is not None:
        raise MacftError("The documents are too short to hold a passage out. Set data.valid=none, or name a file.")
    if not has_validation:
        notice("The documents are too short to hold a passage out, so there is no validation.")
    return examples, None


def _has_prompts(examples: Examples) -> bool:
    """Plain text is trained from its second token."""
    return not examples.loss_mask[examples.offsets[:-1] + 1].all()


def _choose_passages(examples: Examples, cuts: DocumentCuts, share: float | None, seed: int) -> list[_Candidate]:
    """Draws passages until they have `share` of the documents' tokens. The result is in the order of the text."""
    candidates = _best_candidates(examples, cuts)
    document_lengths = {row: len(cuts.levels[row]) for row in np.unique(examples.rows).tolist() if row in cuts.levels}
    total_tokens = sum(document_lengths.values())
    max_document_share = max(_MAX_SHARE_OF_A_DOCUMENT, share or 0)

    chosen: list[_Candidate] = []
    tokens_by_row: Counter[int] = Counter()
    token_count = 0
    for index in np.random.default_rng([seed, 1]).permutation(len(candidates)).tolist():
        passage = candidates[index]
        if tokens_by_row[passage.row] + passage.length > max_document_share * document_lengths[passage.row]:
            continue
        chosen.append(passage)
        tokens_by_row[passage.row] += passage.length
        token_count += passage.length
        if _is_enough(len(chosen), token_count / total_tokens, share):
            break
    return sorted(chosen)


def _is_enough(passage_count: int, token_share: float, wanted_share: float | None) -> bool:
    if wanted_share is not None:
        return token_share >= wanted_share
    if passage_count < _PASSAGES_FOR_A_VERDICT:
        return token_share >= _MAX_SHARE
    return token_share >= _USUAL_SHARE or passage_count >= _MAX_PASSAGES


def _best_candidates(examples: Examples, cuts: DocumentCuts) -> list[_Candidate]:
    """Returns the passages whose text occurs only once. A document keeps its opening, and its end if others will do."""
    candidates = []
    hashes = []
    rows, first_examples = np.unique(examples.rows, return_index=True)
    for row, offset in zip(rows.tolist(), examples.offsets[first_examples].tolist()):
        levels = cuts.levels.get(row)
        if levels is None:
            continue
        for start, end in _passages(levels):
            candidates.append(_Candidate(row, offset + start, offset + end, ends_document=end == len(levels)))
            hashes.append(token_hash(examples.tokens[offset + start : offset + end]))

    copies = Counter(hashes)
    openings = {passage.row: passage for passage in reversed(candidates)}
    distinct = [
        passage for passage, key in zip(candidates, hashes) if copies[key] == 1 and passage != openings[passage.row]
    ]
    inner = [passage for passage in distinct if not passage.ends_document] or distinct
    return [passage for passage in inner if passage.length >= _MIN_PASSAGE_TOKENS] or inner


def _passages(levels: np.ndarray) -> Iterator[tuple[int, int]]:
    """Divides a document into paragraphs, or into smaller parts if it needs those to have one in its middle."""
    for level in (PARAGRAPH, ITEM, SENTENCE, LINE):
        starts = np.flatnonzero(levels <= level).tolist()
        if len(starts) > 2:
            break
    for start, end in pairwise([*starts, len(levels)]):
        for inner_start, inner_end in pairwise(choose_cuts(levels[start:end], _MAX_PASSAGE_TOKENS)):
            yield start + inner_start, start + inner_end


def _cut_out(examples: Examples, passages: list[_Candidate], bos: int | None) -> tuple[Examples, np.ndarray]:
    """Makes an example of each passage, and of the text before and after it. The mask (examples,) marks the passages.

    Each passage is a group of its own, so that even one document gives a confidence interval.
    """
    passage_starts = np.array([passage.start for passage in passages], np.int64)
    passage_ends = np.array([passage.end for passage in passages], np.int64)
    cuts = np.setdiff1d(np.union1d(passage_starts, passage_ends), examples.offsets)
    opening_tokens = examples.tokens[cuts - 1] if bos is None else bos

    old_offsets = np.union1d(examples.offsets, cuts)
    parents = np.searchsorted(examples.offsets, old_offsets[:-1], side="right") - 1
    is_passage = np.isin(old_offsets[:-1], passage_starts)
    groups = examples.independent_units[parents]
    groups[is_passage] = examples.rows.max() + 1 + np.arange(len(passages))
    pieces = replace(
        examples,
        tokens=np.insert(examples.tokens, cuts, opening_tokens),
        loss_mask=np.insert(examples.loss_mask, cuts, False),
        offsets=old_offsets + np.searchsorted(cuts, old_offsets),
        rows=examples.rows[parents],
        groups=groups,
    )
    if examples.prefix_keys is not None:
        pieces = replace(pieces, prefix_keys=np.insert(examples.prefix_keys, cuts, opening_tokens))
    if examples.is_unanswered is not None:
        pieces = replace(pieces, is_unanswered=examples.is_unanswered[parents])
    return pieces, is_passage

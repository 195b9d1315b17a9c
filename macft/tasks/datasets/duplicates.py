"""Finds rows with the same input. A model that was trained on one of them has in effect seen the others.

With `by_prompt`, a row's input is what comes before its last answer. Without, it is all of the row's tokens. Rows for
search have rules of their own, in `linked_rows.py`.
"""

from dataclasses import replace

import numpy as np

from macft.data.examples import Examples, token_hash
from macft.data.images.record import is_image_key
from macft.data.mix import Mix
from macft.tasks.datasets.linked_rows import linked_groups, rows_with_a_training_query

# A prompt with this many different answers, such as "Write a poem", is an instruction for all rows and not an input.
_COMMON_PROMPT_SHARE = 0.2
_COMMON_PROMPT_MIN_ANSWERS = 5


def group_duplicates(examples: Examples, *, by_prompt: bool, mix: Mix | None = None) -> Examples:
    """Fills in `Examples.groups`: each example's group is the number of the first row that has its input.

    Rows that begin with the same image are one group too, so that validation is on images that the model has not seen.
    With a `mix`, a prompt is also an instruction and no input if it is common within one source.
    """
    if examples.text_keys is not None:
        return replace(examples, groups=linked_groups(examples))
    row_numbers, row_of_example = np.unique(examples.rows, return_inverse=True)
    source_of_row = mix.source_of(row_numbers) if mix and mix.is_mixed else None
    (input_hashes,) = _input_hashes([examples], by_prompt, source_of_row)
    if examples.images:
        input_hashes = _by_first_image(examples, input_hashes)
    _, first_row_of_input, input_of_row = np.unique(input_hashes, return_index=True, return_inverse=True)
    group_of_input = row_numbers[first_row_of_input]
    group_of_row = group_of_input[input_of_row]
    return replace(examples, groups=group_of_row[row_of_example])


def rows_seen_in_training(train: Examples, valid: Examples, *, by_prompt: bool) -> np.ndarray:
    """Returns the numbers of the validation rows whose input a training row also has."""
    if valid.text_keys is not None:
        return rows_with_a_training_query(train, valid)
    train_hashes, valid_hashes = _input_hashes([train, valid], by_prompt)
    is_seen = np.isin(valid_hashes, train_hashes)
    return np.unique(valid.rows)[is_seen]


def without_validation_inputs(train: Examples, valid: Examples, *, by_prompt: bool) -> Examples:
    """Returns the training examples whose input no validation row has."""
    train_hashes, valid_hashes = _input_hashes([train, valid], by_prompt)
    unseen_rows = np.unique(train.rows)[~np.isin(train_hashes, valid_hashes)]
    return train.take(np.isin(train.rows, unseen_rows))


def _by_first_image(examples: Examples, input_hashes: np.ndarray) -> np.ndarray:
    """Replaces each of (rows,) hashes with the key of the row's first image, unless many of the rows have that."""
    keys = examples.keys
    first_example_of_row = np.flatnonzero(np.diff(examples.rows, prepend=-1))
    starts = examples.offsets[first_example_of_row * examples.width]
    ends = np.append(starts[1:], len(keys))
    placeholders = np.append(np.flatnonzero(is_image_key(keys)), len(keys))
    first_placeholders = placeholders[np.searchsorted(placeholders, starts)]
    rows_with_images = np.flatnonzero(first_placeholders < ends)

    image_keys = keys[first_placeholders[rows_with_images]]
    _, image_of_row, row_counts = np.unique(image_keys, return_inverse=True, return_counts=True)
    is_common = (row_counts > _COMMON_PROMPT_SHARE * len(starts))[image_of_row]
    hashes = input_hashes.copy()
    hashes[rows_with_images[~is_common]] = image_keys[~is_common].view(np.uint64)
    return hashes


def _input_hashes(splits: list[Examples], by_prompt: bool, source_of_row: np.ndarray | None = None) -> list[np.ndarray]:
    """Hashes each row's input, giving (rows,) for each split.

    The first split decides what is a common prompt, as a whole and within each source that `source_of_row` gives.
    """
    if any(split.prefix_keys is not None for split in splits):
        # Equal rows have equal hashes only if their keys are of one type.
        splits = [replace(split, prefix_keys=split.keys.astype(np.int64, copy=False)) for split in splits]
    row_hashes = [split.row_hashes() for split in splits]
    if not by_prompt:
        return row_hashes
    prompt_hashes = [_prompt_hashes(split, hashes) for split, hashes in zip(splits, row_hashes)]
    common_prompts = _common_prompts(prompt_hashes[0], row_hashes[0])
    if source_of_row is not None:
        rows_by_source = np.split(np.arange(len(source_of_row)), np.flatnonzero(np.diff(source_of_row)) + 1)
        common_in_sources = [_common_prompts(prompt_hashes[0][rows], row_hashes[0][rows]) for rows in rows_by_source]
        common_prompts = np.concatenate([common_prompts, *common_in_sources])
    input_hashes = []
    for split_prompt_hashes, split_row_hashes in zip(prompt_hashes, row_hashes):
        has_common_prompt = np.isin(split_prompt_hashes, common_prompts)
        input_hashes.append(np.where(has_common_prompt, split_row_hashes, split_prompt_hashes))
    return input_hashes


def _common_prompts(prompt_hashes: np.ndarray, row_hashes: np.ndarray) -> np.ndarray:
    """Returns the hashes of the prompts that have so many different answers that they identify no row."""
    _, distinct_rows = np.unique(row_hashes, return_index=True)
    prompts, answer_counts = np.unique(prompt_hashes[distinct_rows], return_counts=True)
    has_large_share = answer_counts > _COMMON_PROMPT_SHARE * len(distinct_rows)
    has_many_answers = answer_counts >= _COMMON_PROMPT_MIN_ANSWERS
    return prompts[has_large_share & has_many_answers]


def _prompt_hashes(examples: Examples, row_hashes: np.ndarray) -> np.ndarray:
    """Hashes the tokens before each row's last answer: (rows,). Plain text has no prompt, and keeps its row's hash."""
    last_example_of_row = np.flatnonzero(np.diff(examples.rows, append=-1))
    sequence_of_row = last_example_of_row * examples.width  # Of a pair, this is the chosen side.
    starts = examples.offsets[sequence_of_row]
    ends = examples.offsets[sequence_of_row + 1]

    in_answer = examples.in_answer
    answer_starts = np.flatnonzero(in_answer[1:] & ~in_answer[:-1]) + 1
    answers_before_end = np.searchsorted(answer_starts, ends)
    # The 0 in front serves a sequence that no answer starts in or before.
    last_answer_starts = np.append(0, answer_starts)[answers_before_end]
    has_prompt = last_answer_starts > starts + 1  # Plain text is trained from its second token.

    hashes = row_hashes.copy()
    for row in np.flatnonzero(has_prompt).tolist():
        prompt = examples.keys[starts[row] : last_answer_starts[row]]
        hashes[row] = token_hash(prompt)
    return hashes

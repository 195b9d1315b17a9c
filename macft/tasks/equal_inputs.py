"""Finding rows with equal inputs. A model that was trained on one of them has seen the others."""

from dataclasses import replace

import numpy as np

from macft.data.examples import Examples, token_hash

# A prompt with this many different answers, such as "Write a poem", is an instruction for all and not an input.
_SHARE_OF_A_COMMON_PROMPT = 0.2
_FEWEST_ANSWERS_TO_A_COMMON_PROMPT = 5


def with_groups(examples: Examples, *, by_prompt: bool) -> Examples:
    """Each example's group is the number of the first row with its input. That is all of it, unless `by_prompt`."""
    rows, row_of_example = np.unique(examples.rows, return_inverse=True)
    (inputs,) = _input_hashes([examples], by_prompt)
    _, first_rows, group_of_row = np.unique(inputs, return_index=True, return_inverse=True)
    return replace(examples, groups=rows[first_rows][group_of_row][row_of_example])


def rows_seen_in_training(train: Examples, valid: Examples, *, by_prompt: bool) -> np.ndarray:
    """The numbers of the validation rows whose input is also a training row's."""
    trained_inputs, valid_inputs = _input_hashes([train, valid], by_prompt)
    return np.unique(valid.rows)[np.isin(valid_inputs, trained_inputs)]


def _input_hashes(splits: list[Examples], by_prompt: bool) -> list[np.ndarray]:
    """For each split, a hash for each row: of its prompt where it has one, and else of all its tokens."""
    wholes = [split.row_hashes() for split in splits]
    if not by_prompt:
        return wholes
    prompts = [_prompt_hashes(split, whole) for split, whole in zip(splits, wholes)]
    _, distinct_rows = np.unique(wholes[0], return_index=True)
    distinct_prompts, answer_counts = np.unique(prompts[0][distinct_rows], return_counts=True)
    is_common = answer_counts > _SHARE_OF_A_COMMON_PROMPT * len(distinct_rows)
    common = distinct_prompts[is_common & (answer_counts >= _FEWEST_ANSWERS_TO_A_COMMON_PROMPT)]
    return [np.where(np.isin(prompt, common), whole, prompt) for prompt, whole in zip(prompts, wholes)]


def _prompt_hashes(examples: Examples, whole_rows: np.ndarray) -> np.ndarray:
    """Of what comes before each row's last answer. Plain text keeps the hash of the whole row."""
    hashes = whole_rows.copy()
    last_sequences = np.flatnonzero(np.diff(examples.rows, append=-1)) * examples.width
    starts, ends = examples.offsets[last_sequences], examples.offsets[last_sequences + 1]
    marks = examples.in_answer
    answer_starts = np.flatnonzero(marks[1:] & ~marks[:-1]) + 1
    last_answers = np.append(0, answer_starts)[np.searchsorted(answer_starts, ends)]
    for place in np.flatnonzero(last_answers > starts + 1).tolist():
        hashes[place] = token_hash(examples.tokens[starts[place] : last_answers[place]])
    return hashes

"""Adds `train.replay`'s general prompts to the training examples, as one more source of the mix.

They have no answers yet. `training/replay.py` has the starting model write those that the run reaches.
"""

from dataclasses import replace

import numpy as np

from macft.data.chat.rendering import render_prompt
from macft.data.chat.template import ChatTemplate
from macft.data.chat.template_choice import known_template
from macft.data.examples import ExampleBuilder, Examples, concatenated
from macft.data.general import replay_prompts
from macft.data.mix import Mix, MixedSource
from macft.errors import MacftError
from macft.tasks.common.loss_positions import completion_tokens
from macft.tasks.common.row_reader import RowReader
from macft.tasks.task import Task

REPLAY = "train.replay"
"""The name of its source. No file of the user's is likely to have it."""


def template_of_result(task: Task, reader: RowReader) -> ChatTemplate | None:
    """Returns the template in which a run's result chats, or None if it does not chat."""
    if not task.output.has_lm_head:
        return None
    if reader.template is None:  # The data is plain text.
        return known_template(reader.model, reader.choice.today if reader.choice else None)
    if reader.template.shipped_as == "raw":
        return None
    return reader.template


def why_no_replay(task: Task, reader: RowReader) -> str | None:
    """Returns the reason, if there is one, why a run cannot have `train.replay`."""
    if not task.takes_replay:
        return f"train.replay applies to task=sft only, and this run's task is {task.name}."
    if reader.template and reader.template.shipped_as == "raw":
        return "train.replay needs a chat template for its prompts, and data.chat_template is raw."
    template = template_of_result(task, reader)
    is_first_taught_to_chat = template is not None and template.shipped_as and not known_template(reader.model)
    if template is None or is_first_taught_to_chat:
        return (
            f"train.replay has the untuned model answer general prompts, and {reader.model.name} is a base model, "
            "which cannot. Add general data to data.train instead."
        )
    return None


def with_replay(share: float, task: Task, reader: RowReader, train: Examples, mix: Mix) -> tuple[Examples, Mix]:
    """Adds the prompts, with the `repeat` at which they are this share of an epoch's examples."""
    reason = why_no_replay(task, reader)
    if reason:
        raise MacftError(reason)
    template = template_of_result(task, reader)
    assert template
    rows = range(reader.row_count, reader.row_count + len(replay_prompts()))
    prompts = _unanswered_prompts(template, rows, task.length_limit(reader))

    examples_in_epoch = float(train.occurrences.sum()) * share / (1 - share)
    mix = mix.with_source(MixedSource(REPLAY, examples_in_epoch / len(prompts), rows))
    return mix.with_repeats(concatenated([train, prompts])), mix


def replay_rows(mix: Mix) -> range:
    """Returns the row numbers of the replay prompts, in the order of `replay_prompts`. A run may have none."""
    return next((source.rows for source in mix.sources if source.name == REPLAY), range(0))


def users_mix(mix: Mix) -> Mix:
    """Returns the sources that the recipe's `data` names."""
    return Mix(tuple(source for source in mix.sources if source.name != REPLAY))


def without_replay(train: Examples, mix: Mix) -> Examples:
    """Returns the training examples that come from the user's rows."""
    rows = replay_rows(mix)
    return train.take(train.rows < rows.start) if rows else train


def _unanswered_prompts(template: ChatTemplate, rows: range, max_length: int) -> Examples:
    """Tokenizes the prompts that leave room for an answer. Until it has one, each is followed by the end of a turn."""
    tokenizer = template.tokenizer
    end_token = tokenizer.encode([template.end_of_turn])[0][-1] if template.end_of_turn else tokenizer.eos
    prompts = [render_prompt(template, [{"role": "user", "content": text}]) for text in replay_prompts()]
    builder = ExampleBuilder()
    for row, prompt in zip(rows, prompts):
        if len(prompt) < max_length:
            builder.add(row, completion_tokens([*prompt, end_token], len(prompt)))
    examples = builder.build()
    if not examples:
        longest = max(map(len, prompts))
        raise MacftError(
            f"No prompt of train.replay leaves room for an answer within {max_length:,} tokens. They have up to "
            f"{longest:,}, so raise data.max_length well above that."
        )
    return replace(examples, is_unanswered=np.ones(len(examples), bool))

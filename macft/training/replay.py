"""Has the starting model answer the replay prompts that a run reaches, and keeps the answers in the run folder.

That model is loaded for this alone, before training, and only if the folder lacks an answer.
"""

import json
from contextlib import closing
from itertools import chain

import numpy as np

from macft.adapters.adapter import Adapter
from macft.backends.devices import Device
from macft.backends.process_group import ProcessGroup, broadcast
from macft.data.general import replay_prompts
from macft.errors import MacftError, counted
from macft.files import encoded, readable
from macft.inference.teacher.answers import gather_answers, greedy_answers, load_teacher
from macft.inference.teacher.plan import Split
from macft.notices import say, tracked
from macft.runs.folder import RunFolder
from macft.runs.layout import REPLAY_ANSWERS
from macft.tasks.common.unanswered import with_answers
from macft.tasks.datasets.replay import replay_rows
from macft.training.setup import Setup

_Answers = dict[int, list[int]]
"""Each answer's tokens, with any end token, by the number of its prompt among `replay_prompts`."""


def with_replay_answers(
    setup: Setup, adapter: Adapter, device: Device, folder: RunFolder | None, process_group: ProcessGroup
) -> Setup:
    """Returns the setup with the answers in its examples. `adapter` is the initial one. All ranks share the work."""
    train = setup.dataset.train
    indices = setup.replay_split.indices
    if not len(indices):  # A very short run may reach none.
        return setup
    numbers = (train.rows[indices] - replay_rows(setup.dataset.mix).start).tolist()

    stored = _read_answers(folder) if folder else {}
    answers: _Answers = dict(broadcast(process_group, list(stored.items())))
    is_missing = np.array([number not in answers for number in numbers])
    if is_missing.any():
        new_answers = _generate(setup, adapter, Split(train, indices[is_missing]), device, process_group)
        answers.update(zip(np.compress(is_missing, numbers).tolist(), new_answers))
        if folder:
            _write_answers(folder, setup, answers)

    needed = [answers[number] for number in numbers]
    tokens = np.fromiter(chain.from_iterable(needed), np.int32)
    lengths = np.array([len(answer) for answer in needed])
    return setup.with_examples(with_answers(train, indices, tokens, lengths), setup.dataset.valid)


def _generate(setup: Setup, adapter: Adapter, split: Split, device: Device, group: ProcessGroup) -> list[list[int]]:
    planned = setup.plan_replay(adapter, split, device)
    if not planned.plan.fits:
        raise MacftError(
            f"train.replay needs {readable(planned.plan.footprint.total)} to write its answers, and the budget is "
            f"{readable(device.budget)}. Lower train.max_new_tokens, or raise machine.memory."
        )
    settings = setup.answer_settings
    count = len(split.indices)
    say(f"Replay: the untuned model answers {counted(count, 'general prompt')}.")
    longest = int(settings.limits(split.examples)[split.indices].max())
    local_indices = split.indices[group.rank :: group.size]
    with closing(load_teacher(planned)) as engine:
        local_answers = greedy_answers(engine, setup.model.tokenizer, split.examples, local_indices, settings)
        local_answers = tracked(local_answers, len(local_indices), "Answers to replay")
        gathered = gather_answers(local_answers, count, longest, group)

    answers = [tokens.tolist() for tokens in np.split(gathered["tokens"], np.cumsum(gathered["lengths"])[:-1])]
    cut_count = sum(answer[-1] not in settings.stop_tokens for answer in answers)
    if cut_count:
        say(f"{cut_count:,} of them reached the limit on their length, and so have no end token.")
    return answers


def _read_answers(folder: RunFolder) -> _Answers:
    """The file is as the run wrote it, since a folder with a changed one is refused when it is locked."""
    path = folder.path / REPLAY_ANSWERS
    if not path.exists():
        return {}
    lines = map(json.loads, path.read_bytes().splitlines())
    return {line["number"]: line["tokens"] for line in lines}


def _write_answers(folder: RunFolder, setup: Setup, answers: _Answers) -> None:
    """Writes the tokens, which are what a resumed run reads, and the texts for the user."""
    prompts = replay_prompts()
    lines = []
    for number, tokens in sorted(answers.items()):
        text = setup.model.tokenizer.decode(tokens, markers=False)
        line = {"number": number, "prompt": prompts[number], "answer": text, "tokens": tokens}
        lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    with folder.staged(REPLAY_ANSWERS) as draft:
        draft.write_bytes(encoded("".join(lines)))

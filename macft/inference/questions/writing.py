"""Has a model write questions about each passage of some documents, and adds those that are kept to a file."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

from macft.adapters.fingerprint import source_fingerprint
from macft.checksums import checksum
from macft.data.documents import Document, Passage, read_documents, split_into_passages
from macft.errors import MacftError, counted
from macft.inference.generation.completions import TextCompletion
from macft.inference.generation.generator import generate_in_order
from macft.inference.questions.checks import Dropped, PassageChecker, Reason, SeenQuestions, parse_reply
from macft.inference.questions.prompts import Prompter
from macft.inference.questions.settings import QuestionSettings
from macft.inference.questions.text import sentences_of
from macft.inference.session import InferenceSession
from macft.json_types import JsonObject
from macft.notices import notice, say, tracked
from macft.ownership.growing_file import GrowingFile, growing_file

_QUESTIONS_PER_SENTENCE = 2
_LOW_SHARE_KEPT = 0.1
_HIGH_SHARE_UNFINISHED = 0.25


@dataclass(frozen=True)
class _PassageToAsk:
    document: Document
    passage: Passage
    asked_about: Sequence[int]
    """For each of its questions, the index of a sentence."""

    @cached_property
    def headings(self) -> list[str]:
        """The document's title, and the headings above the passage."""
        return list(dict.fromkeys(filter(None, [self.document.title, *self.passage.headings])))

    def source(self, quote: str) -> JsonObject:
        """Returns a row's `source`. All rows have all keys, for the libraries that infer a file's schema."""
        return {
            "file": self.document.name,
            "line": self.passage.line,
            "page": self.passage.page,
            "section": " > ".join(self.headings),
            "quote": quote,
        }


@dataclass
class _Progress:
    """It is stored with each passage's rows."""

    inputs: JsonObject
    """The settings, and checksums of all else that decides the rows."""
    passages_done: int = 0
    rows: int = 0
    dropped_by_reason: dict[str, int] = field(default_factory=lambda: {reason.value: 0 for reason in Reason})


def write_questions(
    session: InferenceSession, paths: list[str], out: Path, settings: QuestionSettings, *, overwrite: bool
) -> JsonObject:
    """Writes the rows to `out`, or carries on where an earlier call stopped. Returns what `--json` prints."""
    if out.suffix.lower() != ".jsonl":
        raise MacftError(f"--out should end in .jsonl, not {out.name}.")
    if not paths:
        raise MacftError("Name a folder of documents, or some files.")
    session.require_lm_head()
    documents = read_documents(paths, session.data.settings().encoding)
    with growing_file(out, [*session.source.files, *(document.path for document in documents)]) as output:
        prompter = Prompter(session, settings)
        passages = _passages_to_ask(session, documents, prompter.passage_tokens, settings.per_passage)
        progress = _Progress(_describe_inputs(session, prompter, passages, settings))
        if overwrite:
            output.start_over()
        elif output.state:
            progress = _resumed(output, progress.inputs, len(passages))
        if progress.passages_done < len(passages):
            _write(session, prompter, passages[progress.passages_done :], output, progress)

    _advise(progress, prompter.max_tokens)
    return {
        "out": str(out.absolute()),
        "rows": progress.rows,
        "dropped": sum(progress.dropped_by_reason.values()),
        "dropped_by_reason": progress.dropped_by_reason,
        "documents": len(documents),
        "passages": len(passages),
    }


def _passages_to_ask(
    session: InferenceSession, documents: list[Document], max_tokens: int, per_passage: int | None
) -> list[_PassageToAsk]:
    passages = []
    for document in documents:
        for passage in split_into_passages(document, session.source.model.tokenizer, max_tokens):
            sentence_count = len(sentences_of(passage.text))
            if sentence_count:
                passages.append(_PassageToAsk(document, passage, sentences_to_ask_about(sentence_count, per_passage)))
    if not passages:
        raise MacftError("These documents have no sentence to ask about: they hold only headings or single words.")
    return passages


def sentences_to_ask_about(sentence_count: int, per_passage: int | None) -> list[int]:
    """Returns a sentence's index for each of a passage's questions. They are spread evenly."""
    count = per_passage or _QUESTIONS_PER_SENTENCE * sentence_count
    rounds, rest = divmod(count, sentence_count)
    return [*range(sentence_count)] * rounds + [number * sentence_count // rest for number in range(rest)]


# Resuming.


def _describe_inputs(
    session: InferenceSession, prompter: Prompter, passages: list[_PassageToAsk], settings: QuestionSettings
) -> JsonObject:
    """The documents and the model count by their content, so they may move. The machine may change too."""
    contents = [[passage.source(passage.passage.text), passage.asked_about] for passage in passages]
    return {
        "settings": asdict(settings),
        "model": source_fingerprint(session.source),
        "prompt": checksum(json.dumps(prompter.identity).encode()),
        "passages": checksum(json.dumps(contents).encode()),
    }


def _resumed(output: GrowingFile, inputs: JsonObject, passage_count: int) -> _Progress:
    assert output.state
    progress = _Progress(**output.state)
    changes = _changes(progress.inputs, inputs)
    if changes:
        raise MacftError(
            f"{output.path} holds other questions: {'; '.join(changes)}. "
            "Choose another --out, or add --overwrite to replace it."
        )
    if progress.passages_done < passage_count:
        say(f"Resuming after {progress.passages_done:,} of {counted(passage_count, 'passage')}.")
    else:
        say(f"{output.path} is already complete.")
    return progress


def _changes(old: JsonObject, new: JsonObject) -> list[str]:
    changes = []
    for name, value in new["settings"].items():
        old_value = old["settings"].get(name)
        if old_value != value:
            changes.append(f"--{name.replace('_', '-')} was {_shown(old_value)} and is now {_shown(value)}")
    if old["model"] != new["model"]:
        changes.append("the model has changed")
    # Another model or setting may also change the prompt and the passages, which is then no news.
    if not changes and old["prompt"] != new["prompt"]:
        changes.append("the chat template or macft's prompt has changed")
    if not changes and old["passages"] != new["passages"]:
        changes.append("the documents have changed")
    return changes


def _shown(value: object) -> str:
    return "not set" if value in (None, "") else repr(value)[:60]


def _questions_in(output: GrowingFile) -> Iterator[str]:
    if output.state:
        with output.path.open("rb") as lines:
            yield from (json.loads(line)["messages"][0]["content"] for line in lines)


# Writing.


def _write(
    session: InferenceSession,
    prompter: Prompter,
    passages: list[_PassageToAsk],
    output: GrowingFile,
    progress: _Progress,
) -> None:
    """The batch runs on across passages, and each passage's rows are stored once all of its questions are written."""
    say(f"Writing {counted(sum(len(passage.asked_about) for passage in passages), 'question')}.")
    seen = SeenQuestions(_questions_in(output))
    completions = (completion for passage in passages for completion in _completions_for(passage, prompter))
    finished = generate_in_order(session.engine, completions)
    for passage in tracked(passages, len(passages), "Passages"):
        checker = PassageChecker(passage.passage.text, passage.headings)
        lines = []
        for asked_about, completion in zip(passage.asked_about, finished):
            try:
                if completion.finish_reason == "length":
                    raise Dropped(Reason.UNFINISHED)
                pair = parse_reply(prompter.reply_of(completion))
                quote = checker.supporting_sentence(pair, asked_about)
                seen.add(pair.question)
            except Dropped as dropped:
                progress.dropped_by_reason[dropped.reason] += 1
                continue
            messages = [{"role": "user", "content": pair.question}, {"role": "assistant", "content": pair.answer}]
            lines.append(json.dumps({"messages": messages, "source": passage.source(quote)}, ensure_ascii=False) + "\n")
        progress.passages_done += 1
        progress.rows += len(lines)
        output.add("".join(lines), asdict(progress))


def _completions_for(passage: _PassageToAsk, prompter: Prompter) -> Iterator[TextCompletion]:
    text = passage.passage.text
    sentences = sentences_of(text)
    for number, index in enumerate(passage.asked_about):
        yield prompter.completion(passage.headings, text, sentences[index].text, number)


def _advise(progress: _Progress, max_tokens: int) -> None:
    written = progress.rows + sum(progress.dropped_by_reason.values())
    unfinished = progress.dropped_by_reason[Reason.UNFINISHED]
    if unfinished > _HIGH_SHARE_UNFINISHED * written:
        notice(f"{unfinished:,} of the {written:,} did not end within {max_tokens:,} tokens (--max-tokens).")
    if not progress.rows:
        notice(
            "No question was kept, so the file is empty. Use a larger chat model that knows the documents' language."
        )
    elif progress.rows < _LOW_SHARE_KEPT * written:
        notice("Few questions were kept. A larger chat model that knows the documents' language writes better ones.")

"""Teaches a model some of `xquad`'s English articles, and asks it their real questions without the passage.

python -m benchmarks.questions DATA_FOLDER [--every 8] [--work FOLDER] [machine.backend=mlx ...]

The real questions are only ever asked: nothing is trained, validated or chosen on them. Those of other articles, which
no model has read, show how much of a gain comes from the style of the answers alone.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import macft
from benchmarks.markdown import table_header, table_row
from benchmarks.xquad import english_articles
from macft.json_types import JsonObject
from macft.recipe import Settings
from macft.recipe_files import parse_overrides
from macft.tasks.metrics.confidence_intervals import mean_with_interval
from macft.tasks.scoring.builtin_scorers import BUILTIN_SCORERS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNTUNED = "Untuned"
ON_PASSAGES = "Tuned on the passages"
WITH_QUESTIONS = "Tuned with written questions too"
SHOWN_THE_PASSAGE = "Untuned, with the passage in its prompt"

_MAX_ANSWER_TOKENS = 24
_PASSAGE_REPEAT = 2
_RECIPE = {
    "data.valid": "none",
    "data.max_length": 256,
    "train.epochs": 4,
    "train.batch_size": 4,
    "train.learning_rate": 1e-3,
}
_ARTICLE = re.compile(r"\b(a|an|the)\b", re.IGNORECASE)


class RealQuestion(NamedTuple):
    text: str
    answer: str
    passage: str


def real_questions(articles: list[JsonObject]) -> list[RealQuestion]:
    questions = []
    for article in articles:
        for passage in article["paragraphs"]:
            for question in passage["qas"]:
                questions.append(RealQuestion(question["question"], question["answers"][0]["text"], passage["context"]))
    return questions


def write_documents(articles: list[JsonObject], folder: Path) -> Path:
    """Writes each article as a Markdown file, with its title and its passages and nothing of its questions."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, article in enumerate(articles):
        title = article["title"].replace("_", " ")
        paragraphs = [f"# {title}", *(passage["context"] for passage in article["paragraphs"])]
        (folder / f"{number:02}.md").write_text("\n\n".join(paragraphs) + "\n", "utf-8")
    return folder


def answers_of(source: str, prompts: list[str], machine: JsonObject, stored: Path) -> list[str]:
    """Answers greedily, unless an earlier start of the benchmark has stored the answers."""
    if not stored.exists():
        with macft.load(source, machine=machine) as model:
            stored.write_text(json.dumps(model.generate_all(prompts, max_tokens=_MAX_ANSWER_TOKENS)))
    return list(json.loads(stored.read_text()))


def scores(scorer: str, answers: list[str], questions: list[RealQuestion]) -> np.ndarray:
    """Returns (questions,). Articles do not count, as in SQuAD's own scoring."""
    score = BUILTIN_SCORERS[scorer].score
    expected = [_without_articles(question.answer) for question in questions]
    return np.array(list(map(score, map(_without_articles, answers), expected)))


def _without_articles(text: str) -> str:
    return " ".join(_ARTICLE.sub(" ", text).split())


def with_interval(values: np.ndarray, questions: list[RealQuestion]) -> str:
    """Writes a mean in percent with its 95% interval. The questions of one passage are not independent."""
    _, passage_numbers = np.unique([question.passage for question in questions], return_inverse=True)
    measure = mean_with_interval("score", values, passage_numbers.tolist())
    assert measure.interval
    low, high = measure.interval
    return f"{100 * measure.value:.1f} ({100 * low:.1f} to {100 * high:.1f})"


def print_scores(answers: dict[str, list[str]], taught: list[RealQuestion], others: list[RealQuestion]) -> None:
    """Each model's answers are to the `taught` questions, and then to any `others`."""
    print(table_header("Model", "F1", "Contains the answer, %", "F1 on articles that it has not read"))
    f1 = {}
    for name, texts in answers.items():
        taught_answers = texts[: len(taught)]
        other_answers = texts[len(taught) :]
        f1[name] = scores("f1", taught_answers, taught)
        contains = with_interval(scores("contains", taught_answers, taught), taught)
        f1_of_others = with_interval(scores("f1", other_answers, others), others) if other_answers else ""
        print(table_row(name, with_interval(f1[name], taught), contains, f1_of_others))
    print()
    for name, other in ((ON_PASSAGES, UNTUNED), (WITH_QUESTIONS, UNTUNED), (WITH_QUESTIONS, ON_PASSAGES)):
        print(f"{name}, less {other.lower()}: {with_interval(f1[name] - f1[other], taught)} points of F1.")


def run(data: Path, every: int, writer: str, model: str, work: Path, overrides: Settings) -> None:
    articles = english_articles(data)
    documents = str(write_documents(articles[::every], work / "documents"))
    taught = real_questions(articles[::every])
    others = real_questions(articles[every // 2 :: every])
    machine_overrides = {key: value for key, value in overrides.items() if key.startswith("machine.")}
    machine = {key.removeprefix("machine."): value for key, value in machine_overrides.items()}

    written = macft.questions(documents, model=writer, out=work / "questions.jsonl", overrides=machine_overrides)
    print(f"Kept {written.rows} written questions about {written.passages} passages, and dropped {written.dropped}:")
    print(written.dropped_by_reason)
    print(f"Asking {len(taught)} real questions, and {len(others)} about other articles.\n")

    prompts = [question.text for question in (*taught, *others)]
    answers = {UNTUNED: answers_of(model, prompts, machine, work / "untuned.json")}
    passages = {"path": documents, "repeat": _PASSAGE_REPEAT}
    runs = {ON_PASSAGES: ("passages", [passages]), WITH_QUESTIONS: ("with-questions", [passages, written.out])}
    for name, (folder, sources) in runs.items():
        recipe = {"model": model, "output": str(work / folder), "data.train": sources}
        result = macft.train(recipe | _RECIPE | overrides)
        answers[name] = answers_of(result.output, prompts, machine, work / f"{folder}.json")
    prompts = [f"{question.passage}\n\n{question.text}" for question in taught]
    answers[SHOWN_THE_PASSAGE] = answers_of(model, prompts, machine, work / "shown.json")
    print_scores(answers, taught, others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", help="changes to both recipes")
    parser.add_argument("--every", type=int, default=8, choices=range(2, 49), metavar="N", help="use every Nth article")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--writer", help="the model that writes the questions, if it is another")
    parser.add_argument("--work", type=Path, help="a folder for each stage's result, from which the command resumes")
    arguments = parser.parse_intermixed_args()
    writer = arguments.writer or arguments.model
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.work or Path(scratch)
        run(arguments.data, arguments.every, writer, arguments.model, work, parse_overrides(arguments.overrides))


if __name__ == "__main__":
    main()

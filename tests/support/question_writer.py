"""Lets a random model write real questions: it generates as usual, under a schema that allows nothing else."""

import json
from dataclasses import replace
from pathlib import Path

from macft.inference.questions.prompts import Prompter

HANDBOOK = Path(__file__).parents[2] / "recipes" / "data" / "handbook"
SUPPORTED = {
    "Who founded Gullwick Ferries?": "Marta Oyelaran",
    "How many passengers does the Petrel carry?": "240",
    "Where was the Puffin built?": "in Bergen",
    "What does a day ticket cost?": "18 euros",
    "By whom are refunds approved?": "the harbour master",
    "On which day are fire drills held?": "Tuesday",
    "In what place are life jackets kept?": "under the seats",
}
FAULTY = {"Around how long is the crossing to Skerry Island?": "50 minutes"}


def limit_replies(monkeypatch, answers_by_question=SUPPORTED | FAULTY):
    """The model samples among these questions, whatever the passage."""
    replies = [{"question": question, "answer": answer} for question, answer in answers_by_question.items()]
    monkeypatch.setattr("macft.inference.questions.prompts._SCHEMA", {"enum": replies})


def ask_for_last_words(monkeypatch):
    """The model asks for the last word of each sentence, which gives enough rows to hold some out."""
    completion = Prompter.completion

    def with_one_reply(prompter, headings, passage, sentence, number):
        start, _, last_word = sentence.rpartition(" ")
        reply = {"question": f"{start} what?", "answer": last_word}
        prompter._sampling = replace(prompter._sampling, schema=json.dumps({"const": reply}))
        return completion(prompter, headings, passage, sentence, number)

    monkeypatch.setattr(Prompter, "completion", with_one_reply)

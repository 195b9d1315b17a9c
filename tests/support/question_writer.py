"""Lets a random model write real questions: its schema allows only these, and it samples among them."""

from pathlib import Path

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
    replies = [{"question": question, "answer": answer} for question, answer in answers_by_question.items()]
    monkeypatch.setattr("macft.inference.questions.prompts._SCHEMA", {"enum": replies})

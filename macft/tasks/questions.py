"""Forwards to the new place of these names, until their importers have moved."""

from macft.tasks.datasets.stored_rows import load_rows, save_rows
from macft.tasks.scoring.generation_prompts import Question, question_of
from macft.tasks.scoring.generation_prompts import answered_questions as last_answers

__all__ = ["Question", "last_answers", "load_rows", "question_of", "save_rows"]

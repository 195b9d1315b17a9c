"""Scores generated answers, for `train.score`, `eval --score` and rewards."""

"""One file per task: how its rows become examples, its loss, and its metrics."""

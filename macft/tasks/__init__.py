"""What a run learns. Each task owns how its rows are read, what each step trains on, its loss and its metrics.

- `task.py` has the `Task` interface, and says how to add a task. `registry.py` lists the tasks.
- `sft.py`, `classify.py`, `multilabel.py`, `dpo.py`, `orpo.py`, `kto.py`, `grpo.py` and `distill.py` are the tasks.
- `common/` has the base classes and the readers that several tasks share.
- `datasets/` turns a recipe into training and validation examples, for any task.
- `metrics/` has confidence intervals and classification metrics.
- `scoring/` scores generated answers, for `train.score`, `eval --score` and rewards.
"""

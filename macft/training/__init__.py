"""The one training loop, for every task and backend. No framework is imported here.

`experiments/run.py` calls these modules in order:

    startup.py       locks the run folder, calls `setup.py` and `preflight.py`, loads the model, and resumes
    trainer.py       takes the steps, evaluates, and saves checkpoints
    final_model.py   restores the best checkpoint, and writes it as the run's result
    assessment.py    compares the validation metrics before and after

A step of `trainer.py` takes its batch from `rollouts.step_batch`, for every task, and its gradient from `gradients.py`.
"""

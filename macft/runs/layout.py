"""The names in a run folder that only training and reports need. `ownership/records.py` has the others.

A run folder holds:

    run.json                the settings, the fingerprints of the inputs and, at the end, the result
    recipe.yaml             a recipe that repeats or resumes the run
    metrics.jsonl           a line for each step and each evaluation
    checkpoints/step-N/     a PEFT adapter, the optimizer's moments and the `TrainerState`
    adapter/ or model/      the final weights
    report.html
    valid.safetensors       the validation examples, as tokens
    held-out.jsonl          the validation rows, as the data has them
    calibration.safetensors a sample of the training examples, as tokens, for quantized exports
    start.safetensors       the initial weights, where they are not simply the base model's
    reference.safetensors   the reference model's log-probabilities, for a task that has one
    teacher-logits/         a teacher's top logits and its answers, for a task that has one
    replay-answers.jsonl    the starting model's answers to the general prompts of `train.replay`
"""

METRICS = "metrics.jsonl"
REPORT = "report.html"
REFERENCE = "reference.safetensors"
REPLAY_ANSWERS = "replay-answers.jsonl"
LOCK = ".lock"

REWARD_COLUMNS = "the columns that a function of yours reads"
"""The key of a fingerprint in run.json. It is worded for the message that names the fingerprints that changed."""

"""The answers before and after tuning, which the report and `macft compare` generate in one batch."""

import pytest

import macft
from macft.inference.generation.generator import Generator
from macft.inference.session import InferenceSession


@pytest.mark.slow_except("lora")
@pytest.mark.parametrize("variant", ["lora", "dora", "continued", "new_tokens"])
def test_both_models_in_one_batch_answer_as_each_does_alone(variant, machine, train, monkeypatch):
    settings = {"train__steps": 2, "train__learning_rate": 0.05}
    if variant == "dora":
        settings |= {"method": "dora", "quantize": 4}
    elif variant == "continued":
        settings |= {"lora__init": train(machine, **settings)}
    elif variant == "new_tokens":
        settings |= {"new_tokens": ["<plank>"]}
    run = train(machine, **settings)

    passes = []
    step = Generator.step
    monkeypatch.setattr(Generator, "step", lambda generator: passes.append(1) or step(generator))
    monkeypatch.setattr("macft.inference.evaluation.compare._embedding_drift", lambda *_: [])
    options = {"max_tokens": 6, "overrides": {"machine": machine}}
    together = macft.compare(run, **options)["answers"]
    passes_together = len(passes)

    passes.clear()
    monkeypatch.setattr(InferenceSession, "untuned_adapter_to_mix", lambda _: None)
    assert together == macft.compare(run, **options)["answers"]
    assert any(answer["tuned"] != answer["base"] for answer in together)
    if variant != "new_tokens":  # Their rows in the embeddings differ between the two models.
        assert passes_together < 0.7 * len(passes)

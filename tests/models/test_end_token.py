"""A base model whose tokenizer ends with a chat marker that it never learned."""

import json

import pytest
import transformers

import macft
from macft.models.base import open_model
from macft.models.weights.tensor_files import read_tensors, write_tensors
from tests.support import tiny

DOCUMENT_END = 1
TURN_END = 2


def make(folder, generation_stops=None, untrained=False):
    tokenizer = tiny.byte_level_tokenizer(("<|im_start|>", "<|endoftext|>", "<|im_end|>"))
    tiny.make_model(folder, tokenizer=tokenizer, eos_token_id=DOCUMENT_END)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": generation_stops}))
    if untrained:
        tensors = {name: values.copy() for name, values in read_tensors(folder / "model.safetensors").items()}
        tensors["model.embed_tokens.weight"][TURN_END] = tensors["model.embed_tokens.weight"][0]
        write_tensors(folder / "model.safetensors", tensors)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("sign", [{"generation_stops": DOCUMENT_END}, {"untrained": True}], ids=str)
def test_it_is_treated_as_a_base_model(sign, train, tmp_path, capsys):
    run = train(model=make(tmp_path / "model", **sign))
    said = capsys.readouterr().err
    assert "never learned" in said and "plain template" in said
    with macft.load(run) as model:
        assert model._session.template.end_of_turn == "<|endoftext|>"
    macft.export(run, to="hf", out="merged")
    assert transformers.AutoTokenizer.from_pretrained("merged").eos_token_id == DOCUMENT_END


@pytest.mark.parametrize("stops", [[TURN_END, DOCUMENT_END], None])
def test_a_tuned_model_keeps_its_end_of_turn(stops, tmp_path):
    assert open_model(str(make(tmp_path / "model", stops))).tokenizer.eos == TURN_END

"""Planning full-size models from their configs."""

import json

from tests.support import runs, samples, tiny

LLAMA_7B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
LLAMA_7B |= {"num_attention_heads": 32, "vocab_size": 32000, "max_position_embeddings": 4096, "torch_dtype": "float16"}
LONG = "The ship sailed on through the night. " * 400


def plan(tmp_path, config, rows, *words, tokenizer=True):
    (tmp_path / "model").mkdir(exist_ok=True)
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    if tokenizer:
        tiny.byte_level_tokenizer().save_pretrained(tmp_path / "model")
    samples.write_rows(tmp_path / "rows.jsonl", rows)
    return runs.macft_cli("plan", *words, "model=model", "data.train=rows.jsonl", "--json")

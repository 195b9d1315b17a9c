"""Planning full-size models from their configs."""

import json

from tests.support import runs, samples, tiny

LLAMA_7B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "torch_dtype": "float16",
}
LONG = "The ship sailed on through the night. " * 400


def plan(tmp_path, config, rows, *words, tokenizer=True):
    """Runs `macft plan` on these rows, for a model that has this config and no weights."""
    folder = tmp_path / "model"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tokenizer:
        tiny.byte_level_tokenizer().save_pretrained(folder)
    samples.write_rows(tmp_path / "rows.jsonl", rows)
    return runs.macft_cli("plan", *words, "model=model", "data.train=rows.jsonl", "--json")

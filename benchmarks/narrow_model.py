"""A Llama so narrow that its arithmetic takes almost no time, with an adapter that both macft and mlx-lm can load."""

import json
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from benchmarks.random_model import write_random_model

_CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 1024,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
_LORA = {"rank": 8, "scale": 2.0, "dropout": 0.0}


class NarrowModel(NamedTuple):
    base: Path
    adapter: Path


def write_narrow_model(folder: Path, num_layers: int, packed: bool) -> NarrowModel:
    """Writes the model in float16, or `packed` at 4 bits, and a random adapter of all its layers in mlx-lm's format."""
    # mlx-lm makes its stream when it is imported, which must be after a simulated Mac has been installed.
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model

    base = write_random_model(_CONFIG | {"num_hidden_layers": num_layers}, folder / "base", packed=packed)
    model, _ = load_model(base)
    model.freeze()
    linear_to_lora_layers(model, num_layers, _LORA)
    mx.random.seed(0)
    trained = dict(tree_flatten(model.trainable_parameters()))
    tensors = {name: mx.random.normal(tensor.shape, scale=0.02) for name, tensor in trained.items()}

    adapter = folder / "adapter"
    adapter.mkdir()
    mx.save_safetensors(str(adapter / "adapters.safetensors"), tensors)
    config = {"model": str(base), "fine_tune_type": "lora", "num_layers": num_layers, "lora_parameters": _LORA}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return NarrowModel(base, adapter)

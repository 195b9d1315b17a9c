"""Writes sentence-transformers' files in the older layout, which all its versions and most embedding servers read."""

from pathlib import Path

from macft.files import write_json
from macft.json_types import JsonObject
from macft.models.sentence_modules.modules import ACTIVATION_CLASSES, POOLING_FLAGS, Dense, SentenceModules
from macft.models.sentence_modules.reading import (
    CHAT_SETTINGS,
    MODEL_CONFIG,
    MODULE_CONFIG,
    MODULE_WEIGHTS,
    MODULES,
    TRANSFORMER_CONFIG,
)
from macft.models.weights.tensor_files import write_tensors


def write_sentence_modules(folder: Path, modules: SentenceModules) -> None:
    """Writes the files with which `SentenceTransformer` loads the model or the adapter in `folder`."""
    kinds = ["Transformer", "Pooling", *(type(layer).__name__ for layer in modules.layers)]
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds) if number)]
    entries = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(zip(kinds, paths))
    ]
    write_json(folder / MODULES, entries)
    write_json(folder / MODEL_CONFIG, _model_config(modules))
    transformer_config = {"max_seq_length": modules.max_length, "do_lower_case": modules.lowers_case}
    if modules.uses_chat_template:
        transformer_config |= CHAT_SETTINGS
    write_json(folder / TRANSFORMER_CONFIG, transformer_config)

    _, pooling_path, *layer_paths = paths
    (folder / pooling_path).mkdir()
    write_json(folder / pooling_path / MODULE_CONFIG, _pooling_config(modules))
    for layer, path in zip(modules.layers, layer_paths):
        if isinstance(layer, Dense):
            _write_dense(folder / path, layer)


def _model_config(modules: SentenceModules) -> JsonObject:
    config: JsonObject = {
        "prompts": dict(modules.prompts),
        "default_prompt_name": modules.default_prompt_name,
        "similarity_fn_name": modules.similarity,
    }
    if modules.truncate_dim:
        config["truncate_dim"] = modules.truncate_dim
    return config


def _pooling_config(modules: SentenceModules) -> JsonObject:
    config: JsonObject = {"word_embedding_dimension": modules.hidden_size, "include_prompt": modules.pools_prompt}
    in_flag_order = tuple(mode for mode in POOLING_FLAGS if mode in modules.pooling)
    if in_flag_order != modules.pooling:  # Only the later layout can say this.
        return config | {"pooling_mode": list(modules.pooling)}
    return config | {flag: mode in modules.pooling for mode, flag in POOLING_FLAGS.items()}


def _write_dense(folder: Path, layer: Dense) -> None:
    outputs, inputs = layer.weight.shape
    config = {
        "in_features": inputs,
        "out_features": outputs,
        "bias": layer.bias is not None,
        "activation_function": ACTIVATION_CLASSES[layer.activation],
    }
    tensors = {"linear.weight": layer.weight}
    if layer.bias is not None:
        tensors["linear.bias"] = layer.bias
    folder.mkdir()
    write_json(folder / MODULE_CONFIG, config)
    write_tensors(folder / MODULE_WEIGHTS, tensors)

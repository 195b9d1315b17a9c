"""Reads a sentence-transformers model's files, in the layout of its version 2 and in that of its later ones.

Whatever would change the vectors and is not followed here is refused by name.
"""

import json
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from macft.errors import MacftError, first_line, listing
from macft.files import read_json
from macft.json_types import JsonObject
from macft.models.blocks import Shapes
from macft.models.hub import ModelFiles
from macft.models.sentence_modules.modules import ACTIVATION_CLASSES, POOLING_FLAGS, Dense, Normalize, SentenceModules
from macft.models.spec import ModelSpec
from macft.models.weights.quantization import as_float32
from macft.models.weights.tensor_files import read_tensors

MODULES = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
MODULE_CONFIG = "config.json"
MODULE_WEIGHTS = "model.safetensors"

# The earliest versions named the file after the model's family.
_TRANSFORMER_CONFIGS = (
    TRANSFORMER_CONFIG,
    *(f"sentence_{family}_config.json" for family in ("roberta", "distilbert", "xlm-roberta")),
)
_LAST_HIDDEN_STATE = {"method": "forward", "method_output_name": "last_hidden_state"}
CHAT_SETTINGS: JsonObject = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": _LAST_HIDDEN_STATE, "message": _LAST_HIDDEN_STATE | {"format": "flat"}},
}
"""The Transformer's settings where the library puts each text into a chat template."""
# The values with which a module does what macft does. Its config may have these, the keys that are read, and blanks.
_TEXT_SETTINGS = CHAT_SETTINGS | {"modality_config": {"text": _LAST_HIDDEN_STATE}}
_LAYER_DEFAULTS: JsonObject = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_TRANSFORMER_KEYS = ("max_seq_length", "do_lower_case", "unpad_inputs")
_POOLING_KEYS = ("embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt")
_DENSE_KEYS = ("in_features", "out_features", "bias", "activation_function")
_MAX_NAME_LENGTH = 80


def has_sentence_modules(folder: Path) -> bool:
    """Tells whether the folder holds modules that make vectors. Those of a `CrossEncoder` make scores."""
    if not (folder / MODULES).is_file():
        return False
    return _optional_json(folder / MODEL_CONFIG).get("model_type") != "CrossEncoder"


def read_sentence_modules(files: ModelFiles, spec: ModelSpec) -> SentenceModules:
    """Reads the modules that `files` put around a model of this spec. From the Hub, it fetches their folders."""
    try:
        return _read(files, spec)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise MacftError(
            f"The sentence-transformers files of {files.name} are damaged ({first_line(error)}). Copy them again."
        ) from None


class _Entry(NamedTuple):
    """One module in modules.json."""

    kind: str
    """The name of its class."""
    path: str
    """Its folder, within the model's."""


def _read(files: ModelFiles, spec: ModelSpec) -> SentenceModules:
    """A file with values of the wrong types raises whatever Python does, and the caller calls it damaged."""
    model_config = _model_config(files)
    pooling_entry, *layer_entries = _module_entries(files)
    _fetch_module_files(files, [pooling_entry, *layer_entries])
    transformer_config = _transformer_config(files)
    pooling_config = read_json(files.folder / pooling_entry.path / MODULE_CONFIG)
    pooling = _pooling_modes(files, pooling_config)

    return SentenceModules(
        hidden_size=spec.hidden_size,
        pooling=pooling,
        max_length=_max_length(files, transformer_config, spec),
        layers=_read_layers(files, layer_entries, size=len(pooling) * spec.hidden_size),
        pools_prompt=bool(pooling_config.get("include_prompt", True)),
        prompts=_prompts(model_config),
        default_prompt_name=model_config.get("default_prompt_name"),
        uses_chat_template=_uses_chat_template(transformer_config),
        lowers_case=bool(transformer_config.get("do_lower_case")),
        similarity=str(model_config.get("similarity_fn_name") or "cosine"),
        truncate_dim=int(model_config.get("truncate_dim") or 0) or None,
    )


def _model_config(files: ModelFiles) -> JsonObject:
    """Returns the settings of the whole model, and refuses one that gives no dense vector, such as a sparse encoder."""
    config = _optional_json(files.folder / MODEL_CONFIG)
    model_type = config.get("model_type", "SentenceTransformer")
    if model_type != "SentenceTransformer":
        raise _refusal(files, f"is a {_shortened(model_type)}")
    return config


def _prompts(model_config: JsonObject) -> dict[str, str]:
    """Returns the prompts by name. One that is null is empty."""
    prompts = model_config.get("prompts") or {}
    return {name: str(text or "") for name, text in prompts.items()}


def _fetch_module_files(files: ModelFiles, entries: list[_Entry]) -> None:
    """Fetches the modules' folders from the Hub, and refuses a copy that lacks one. `Normalize` needs none."""
    configs = []
    weights = []
    for kind, path in entries:
        if kind != "Normalize":
            configs.append(f"{path}/{MODULE_CONFIG}")
        if kind == "Dense":
            weights.append(f"{path}/{MODULE_WEIGHTS}")
    files.fetch(configs + weights)
    for name in configs:
        if not (files.folder / name).is_file():
            raise MacftError(f"{files.name} lacks {name}, which its {MODULES} names. Copy it from the original model.")


def _transformer_config(files: ModelFiles) -> JsonObject:
    """Returns the Transformer's settings. A model may have none, as Qwen3-Embedding does."""
    for name in _TRANSFORMER_CONFIGS:
        config = _optional_json(files.folder / name)
        if config:
            followed_settings = CHAT_SETTINGS if _uses_chat_template(config) else _TEXT_SETTINGS
            _refuse_other_settings(files, "Transformer", config, _TRANSFORMER_KEYS, followed_settings)
            return config
    return {}


def _uses_chat_template(transformer_config: JsonObject) -> bool:
    """The library makes a chat of every text if the model takes messages at all."""
    return "message" in transformer_config.get("modality_config", ())


def _max_length(files: ModelFiles, transformer_config: JsonObject, spec: ModelSpec) -> int:
    """Returns the limit on a text's tokens, within the model's context."""
    limit = transformer_config.get("max_seq_length")
    if not limit:  # Later versions keep it in the tokenizer's config.
        limit = _optional_json(files.folder / "tokenizer_config.json").get("model_max_length")
    context_length = spec.max_position_embeddings
    return min(int(limit or context_length), context_length)


def _read_layers(files: ModelFiles, entries: list[_Entry], size: int) -> tuple[Dense | Normalize, ...]:
    """Reads the modules that follow the pooling, whose vectors have `size` numbers."""
    layers: list[Dense | Normalize] = []
    for kind, path in entries:
        config = _optional_json(files.folder / path / MODULE_CONFIG)
        _refuse_other_settings(files, kind, config, _DENSE_KEYS, _LAYER_DEFAULTS)
        if kind == "Normalize":
            layers.append(Normalize())
            continue
        dense = _read_dense(files, path, config, size)
        layers.append(dense)
        size = len(dense.weight)
    return tuple(layers)


def _module_entries(files: ModelFiles) -> list[_Entry]:
    """Returns the pooling, and each module after it."""
    entries = []
    listed_modules = json.loads((files.folder / MODULES).read_bytes())
    for number, entry in enumerate(listed_modules):
        full_name = str(entry["type"])
        kind = full_name.rpartition(".")[2]
        is_built_in = full_name.startswith("sentence_transformers.")
        if not is_built_in or kind not in _followed_kinds(number):
            raise _refusal(files, f"has {_shortened(full_name)} as its module {number}")
        path = PurePosixPath(entry["path"])
        if number == 0 and path.parts:
            raise _refusal(files, f"keeps its Transformer in the folder {_shortened(path)}")
        if path.is_absolute() or ".." in path.parts:
            raise _refusal(files, f"keeps its {kind} outside its own folder")
        entries.append(_Entry(kind, str(path)))
    if len(entries) < 2:
        raise _refusal(files, "has no Pooling")
    return entries[1:]


def _followed_kinds(number: int) -> list[str]:
    """Returns the classes that the module with this number may have."""
    if number == 0:
        return ["Transformer"]
    if number == 1:
        return ["Pooling"]
    return ["Dense", "Normalize"]


def _pooling_modes(files: ModelFiles, config: JsonObject) -> tuple[str, ...]:
    """Returns the modes, which version 2 sets with a flag for each, and later ones name in `pooling_mode`."""
    _refuse_other_settings(files, "Pooling", config, (*_POOLING_KEYS, *POOLING_FLAGS.values()), {})
    flagged_modes = [mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)]
    modes = config.get("pooling_mode") or flagged_modes or "mean"
    if isinstance(modes, str):
        modes = [modes]
    for mode in modes:
        if mode not in POOLING_FLAGS:
            raise _refusal(files, f"has the pooling mode {_shortened(mode)}")
    return tuple(modes)


def _read_dense(files: ModelFiles, path: str, config: JsonObject, input_size: int) -> Dense:
    """Reads the dense layer in the folder `path`, which must take vectors of `input_size` numbers."""
    activation = _activation(files, config)
    weights_file = files.folder / path / MODULE_WEIGHTS
    if not weights_file.is_file():
        raise MacftError(
            f"The Dense module {path} of {files.name} has no {MODULE_WEIGHTS}, and macft opens no pickled file. "
            "If you trust the model, load it in sentence-transformers and call save_pretrained."
        )
    tensors = {name: as_float32(values) for name, values in read_tensors(weights_file).items()}
    shapes: Shapes = {"linear.weight": (config["out_features"], input_size)}
    if config.get("bias", True):
        shapes["linear.bias"] = (config["out_features"],)
    stored_shapes = {name: values.shape for name, values in tensors.items()}
    if stored_shapes != shapes:
        raise MacftError(f"The tensors in {weights_file} do not fit the vectors of {input_size} numbers before them.")
    return Dense(
        weight=tensors["linear.weight"],
        bias=tensors.get("linear.bias"),
        activation=activation,
    )


def _activation(files: ModelFiles, dense_config: JsonObject) -> str:
    """Returns a dense layer's activation, as a key of `ACTIVATION_CLASSES`. The library's default is Tanh."""
    full_name = str(dense_config.get("activation_function", ACTIVATION_CLASSES["Tanh"]))
    activation = full_name.rpartition(".")[2]
    is_built_in = full_name.startswith("torch.nn.")
    if not is_built_in or activation not in ACTIVATION_CLASSES:
        raise _refusal(files, f"has a Dense module with the activation {_shortened(full_name)}")
    return activation


def _refuse_other_settings(
    files: ModelFiles, kind: str, config: JsonObject, read_keys: tuple[str, ...], defaults: JsonObject
) -> None:
    """Refuses a module's config if it has a key that is neither read, nor blank, nor at its default."""
    others = []
    for key, value in config.items():
        if value and key not in read_keys and value != defaults.get(key):
            others.append(key)
    if others:
        raise _refusal(files, f"sets {_shortened(listing(others, 3))} in its {kind} module")


def _refusal(files: ModelFiles, problem: str) -> MacftError:
    """`problem` completes a sentence whose subject is the model."""
    return MacftError(
        f"{files.name} {problem}, which macft cannot follow, so its vectors would differ from sentence-transformers'. "
        f"macft follows a Transformer, a Pooling, and then Dense and Normalize modules. For the bare model, use a copy "
        f"without {MODULES}."
    )


def _shortened(value: object) -> str:
    """Returns a value from a model's files, to quote in a message."""
    return str(value)[:_MAX_NAME_LENGTH]


def _optional_json(path: Path) -> JsonObject:
    """Reads a config that the library also does without."""
    if not path.is_file():
        return {}
    return read_json(path)

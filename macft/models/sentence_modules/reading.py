"""Reads a sentence-transformers model's files, in the layout of its version 2 and in that of its later ones.

Whatever would change the vectors and is not followed here is refused by name.
"""

import json
from pathlib import Path, PurePosixPath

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


def _read(files: ModelFiles, spec: ModelSpec) -> SentenceModules:
    folder = files.folder
    model_config = _optional_json(folder / MODEL_CONFIG)
    model_type = model_config.get("model_type", "SentenceTransformer")
    if model_type != "SentenceTransformer":
        raise _refusal(files, f"is a {str(model_type)[:_MAX_NAME_LENGTH]}")
    (_, pooling_path), *layer_entries = _module_entries(files)
    needed_files = [f"{pooling_path}/{MODULE_CONFIG}"]
    for kind, path in layer_entries:
        if kind == "Dense":
            needed_files += [f"{path}/{MODULE_CONFIG}", f"{path}/{MODULE_WEIGHTS}"]
    files.fetch(needed_files)
    for name in needed_files:
        if name.endswith(MODULE_CONFIG) and not (folder / name).is_file():
            raise MacftError(f"{files.name} lacks {name}, which its {MODULES} names. Copy it from the original model.")

    transformer_config = next(filter(None, (_optional_json(folder / name) for name in _TRANSFORMER_CONFIGS)), {})
    uses_chat_template = "message" in transformer_config.get("modality_config", ())
    followed_settings = CHAT_SETTINGS if uses_chat_template else _TEXT_SETTINGS
    _refuse_other_settings(files, "Transformer", transformer_config, _TRANSFORMER_KEYS, followed_settings)
    pooling_config = read_json(folder / pooling_path / MODULE_CONFIG)
    pooling = _pooling_modes(files, pooling_config)

    layers: list[Dense | Normalize] = []
    size = len(pooling) * spec.hidden_size
    for kind, path in layer_entries:
        config = _optional_json(folder / path / MODULE_CONFIG)
        _refuse_other_settings(files, kind, config, _DENSE_KEYS, _LAYER_DEFAULTS)
        if kind == "Normalize":
            layers.append(Normalize())
            continue
        dense = _read_dense(files, path, config, size)
        layers.append(dense)
        size = len(dense.weight)

    # Later versions keep the length limit in the tokenizer's config.
    tokenizer_limit = _optional_json(folder / "tokenizer_config.json").get("model_max_length")
    max_length = transformer_config.get("max_seq_length") or tokenizer_limit or spec.max_position_embeddings
    prompts = {str(name): str(text or "") for name, text in (model_config.get("prompts") or {}).items()}
    truncate_dim = model_config.get("truncate_dim")
    return SentenceModules(
        hidden_size=spec.hidden_size,
        pooling=pooling,
        max_length=min(int(max_length), spec.max_position_embeddings),
        layers=tuple(layers),
        pools_prompt=bool(pooling_config.get("include_prompt", True)),
        prompts=prompts,
        default_prompt_name=model_config.get("default_prompt_name"),
        uses_chat_template=uses_chat_template,
        lowers_case=bool(transformer_config.get("do_lower_case")),
        similarity=str(model_config.get("similarity_fn_name") or "cosine"),
        truncate_dim=int(truncate_dim) if truncate_dim else None,
    )


def _module_entries(files: ModelFiles) -> list[tuple[str, str]]:
    """Returns the class name and the folder of the pooling, and of each module after it."""
    entries = []
    for number, entry in enumerate(json.loads((files.folder / MODULES).read_bytes())):
        full_name = str(entry["type"])
        kind = full_name.rpartition(".")[2]
        expected_kinds = {0: ["Transformer"], 1: ["Pooling"]}.get(number, ["Dense", "Normalize"])
        if not full_name.startswith("sentence_transformers.") or kind not in expected_kinds:
            raise _refusal(files, f"has {full_name[:_MAX_NAME_LENGTH]} as its module {number}")
        path = PurePosixPath(entry["path"])
        if number == 0 and path.parts:
            raise _refusal(files, f"keeps its Transformer in the folder {str(path)[:_MAX_NAME_LENGTH]}")
        if path.is_absolute() or ".." in path.parts:
            raise _refusal(files, f"keeps its {kind} outside its own folder")
        entries.append((kind, str(path)))
    if len(entries) < 2:
        raise _refusal(files, "has no Pooling")
    return entries[1:]


def _pooling_modes(files: ModelFiles, config: JsonObject) -> tuple[str, ...]:
    _refuse_other_settings(files, "Pooling", config, (*_POOLING_KEYS, *POOLING_FLAGS.values()), {})
    flagged_modes = [mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)]
    modes = config.get("pooling_mode") or flagged_modes or "mean"
    if isinstance(modes, str):
        modes = [modes]
    for mode in modes:
        if mode not in POOLING_FLAGS:
            raise _refusal(files, f"has the pooling mode {str(mode)[:_MAX_NAME_LENGTH]}")
    return tuple(modes)


def _read_dense(files: ModelFiles, path: str, config: JsonObject, input_size: int) -> Dense:
    full_name = str(config.get("activation_function", ACTIVATION_CLASSES["Tanh"]))
    activation = full_name.rpartition(".")[2]
    if not full_name.startswith("torch.nn.") or activation not in ACTIVATION_CLASSES:
        raise _refusal(files, f"has a Dense module with the activation {full_name[:_MAX_NAME_LENGTH]}")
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
    if {name: values.shape for name, values in tensors.items()} != shapes:
        raise MacftError(f"The tensors in {weights_file} do not fit the vectors of {input_size} numbers before them.")
    return Dense(tensors["linear.weight"], tensors.get("linear.bias"), activation)


def _refuse_other_settings(
    files: ModelFiles, kind: str, config: JsonObject, read_keys: tuple[str, ...], defaults: JsonObject
) -> None:
    others = [key for key, value in config.items() if value and key not in read_keys and value != defaults.get(key)]
    if others:
        raise _refusal(files, f"sets {listing(others, 3)[:_MAX_NAME_LENGTH]} in its {kind} module")


def _refusal(files: ModelFiles, problem: str) -> MacftError:
    return MacftError(
        f"{files.name} {problem}, which macft cannot follow, so its vectors would differ from sentence-transformers'. "
        f"macft follows a Transformer, a Pooling, and then Dense and Normalize modules. For the bare model, use a copy "
        f"without {MODULES}."
    )


def _optional_json(path: Path) -> JsonObject:
    if not path.is_file():
        return {}
    return read_json(path)

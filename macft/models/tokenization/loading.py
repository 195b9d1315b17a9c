"""Loading a tokenizer through transformers, with the same result whichever optional packages are installed."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from macft.errors import MacftError, first_line
from macft.files import read_json, write_json
from macft.json_types import JsonObject
from macft.models.library_warnings import relayed_warnings

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedConfig, TokenizersBackend

_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "vocab.txt",
    "vocab.json",
    "tekken.json",
)
_CONFIG = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_SETTINGS_FILES = (_CONFIG, _TEMPLATE, "special_tokens_map.json", "added_tokens.json")
_SAMPLE = "the sun and the sea"  # Any tokenizer for natural language should give this back.


def has_tokenizer(folder: Path) -> bool:
    """Tells whether the folder holds a vocabulary."""
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def has_tokenizer_settings(folder: Path) -> bool:
    """Tells whether the folder holds a chat template or says which tokens are special."""
    return any((folder / name).is_file() for name in _SETTINGS_FILES)


def load_with_settings(folder: Path, settings: Path, config: "PreTrainedConfig") -> "TokenizersBackend":
    """Loads the vocabulary in `folder`, under the template and special tokens of an adapter that has no vocabulary."""
    if not has_tokenizer(folder):
        return load_tokenizer(folder, config)
    base_config = _read_tokenizer_config(folder)
    adapter_config = _read_tokenizer_config(settings)
    with TemporaryDirectory() as name:
        merged = Path(name)
        _copy_files((*_VOCABULARY_FILES, "merges.txt", *_SETTINGS_FILES), folder, merged)
        _copy_files(_SETTINGS_FILES, settings, merged)
        if "chat_template" in adapter_config and not (settings / _TEMPLATE).is_file():
            (merged / _TEMPLATE).unlink(missing_ok=True)  # The base's file would win over the adapter's key.
        write_json(merged / _CONFIG, base_config | adapter_config)
        return load_tokenizer(merged, config)


def _read_tokenizer_config(folder: Path) -> JsonObject:
    if not (folder / _CONFIG).is_file():
        return {}
    return read_json(folder / _CONFIG)


def _copy_files(names: tuple[str, ...], source: Path, target: Path) -> None:
    """Copies those of the named files that `source` has."""
    for name in names:
        if (source / name).is_file():
            shutil.copyfile(source / name, target / name)


def load_tokenizer(folder: Path, config: "PreTrainedConfig") -> "TokenizersBackend":
    """Loads the tokenizer in `folder`, and refuses it if it would corrupt text."""
    if not has_tokenizer(folder):
        raise MacftError(f"{folder} has no tokenizer. Copy the model's tokenizer files into it.")
    with relayed_warnings(f"the tokenizer in {folder}"):
        tokenizer = _from_pretrained(folder, config)
        if _has_wrong_tekken_pattern(tokenizer.backend_tokenizer):
            tokenizer = _from_pretrained(folder, config, fix_mistral_regex=True)
    # Some files carry the settings of their last use, which would cut and pad texts silently.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    _check_round_trip(tokenizer, folder)
    return tokenizer


def _from_pretrained(folder: Path, config: "PreTrainedConfig", **options: bool) -> "TokenizersBackend":
    from transformers import AutoTokenizer

    try:
        # Where mistral-common is installed, transformers would hand a tekken.json to that, which takes no template.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, mistral_format=False, **options
        )
    except (OSError, ValueError, KeyError) as error:
        raise MacftError(f"Cannot load the tokenizer in {folder}: {first_line(error)}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        kind = type(tokenizer).__name__
        raise MacftError(f"The tokenizer in {folder} is a {kind}. macft needs one that has a tokenizer.json.")
    return tokenizer


def _has_wrong_tekken_pattern(backend: "Tokenizer") -> bool:
    """Tells whether this is one of Mistral's Tekken tokenizers, converted with another pattern than its model learned.

    transformers marks every large tokenizer of an older Mistral model as suspect. Its fix would ruin one that is not
    Tekken, which is byte-level and, unlike Llama 3's and Qwen's, begins with its special tokens.
    """
    is_suspect = getattr(backend, "fix_mistral_regex", None) is False
    return is_suspect and "ByteLevel" in repr(backend.pre_tokenizer) and 0 in backend.get_added_tokens_decoder()


def _check_round_trip(tokenizer: "TokenizersBackend", folder: Path) -> None:
    """Raises if a sample does not survive encoding. A class that does not match its files can drop every space."""
    backend = tokenizer.backend_tokenizer
    words = _SAMPLE.split()
    unknown_token = getattr(backend.model, "unk_token", tokenizer.unk_token)
    encoded_words = backend.encode_batch(words, add_special_tokens=False)
    if any(encoding.tokens[-1:] == [unknown_token] for encoding in encoded_words):
        return  # A vocabulary for proteins, say, cannot spell the sample.

    letters = "".join(words)
    ids = backend.encode(_SAMPLE, add_special_tokens=False).ids
    decoded = backend.decode(ids)
    decoded_words = decoded.split()
    encodes_spaces = ids != backend.encode(letters, add_special_tokens=False).ids
    decodes_spaces = len(decoded_words) >= len(words)
    keeps_letters = backend.decoder is None or "".join(decoded_words) == letters
    if not (encodes_spaces and decodes_spaces and keeps_letters):
        raise MacftError(
            f"The tokenizer in {folder} turns {_SAMPLE!r} into {decoded!r}, so it would corrupt the data. transformers "
            f"loads it as a {type(tokenizer).__name__}: check tokenizer_class in its tokenizer_config.json."
        )

"""Loading a tokenizer through transformers, with the same result whichever optional packages are installed."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from macft.errors import MacftError, first_line
from macft.files import read_json, write_json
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
_CONFIG, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_SETTINGS_FILES = (_CONFIG, _TEMPLATE, "special_tokens_map.json", "added_tokens.json")
_SAMPLE = "the sun and the sea"


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def has_tokenizer_settings(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _SETTINGS_FILES)


def load_with_settings(folder: Path, settings: Path, config: "PreTrainedConfig") -> "TokenizersBackend":
    """The vocabulary in `folder`, under the template and special tokens of an adapter that was saved without one."""
    if not has_tokenizer(folder):
        return load_tokenizer(folder, config)
    theirs, own = (read_json(place / _CONFIG) if (place / _CONFIG).is_file() else {} for place in (folder, settings))
    with TemporaryDirectory() as name:
        joined = Path(name)
        for place, files in (
            (folder, (*_VOCABULARY_FILES, "merges.txt", *_SETTINGS_FILES)),
            (settings, _SETTINGS_FILES),
        ):
            for file in (place / file for file in files if (place / file).is_file()):
                shutil.copyfile(file, joined / file.name)
        if "chat_template" in own and not (settings / _TEMPLATE).is_file():
            (joined / _TEMPLATE).unlink(missing_ok=True)  # The base's file would win over the adapter's key.
        write_json(joined / _CONFIG, theirs | own)
        return load_tokenizer(joined, config)


def load_tokenizer(folder: Path, config: "PreTrainedConfig") -> "TokenizersBackend":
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
    """Mistral's Tekken tokenizers were first converted with another split pattern than their models learned.

    transformers marks every large tokenizer of an older Mistral model as suspect. Its fix would ruin one that is not
    Tekken, which is byte-level and, unlike Llama 3's and Qwen's, begins with its special tokens.
    """
    is_suspect = getattr(backend, "fix_mistral_regex", None) is False
    return is_suspect and "ByteLevel" in repr(backend.pre_tokenizer) and 0 in backend.get_added_tokens_decoder()


def _check_round_trip(tokenizer: "TokenizersBackend", folder: Path) -> None:
    """A tokenizer class that does not match its files can drop every space, with no error."""
    backend = tokenizer.backend_tokenizer
    ids = backend.encode(_SAMPLE, add_special_tokens=False).ids
    words = backend.encode_batch(_SAMPLE.split(), add_special_tokens=False)
    if any(word.tokens[-1:] == [getattr(backend.model, "unk_token", tokenizer.unk_token)] for word in words):
        return  # A vocabulary for proteins, say, cannot spell the sample.
    decoded = backend.decode(ids)
    keeps_spaces = ids != backend.encode(_SAMPLE.replace(" ", ""), add_special_tokens=False).ids
    keeps_letters = backend.decoder is None or "".join(decoded.split()) == _SAMPLE.replace(" ", "")
    if not keeps_spaces or not keeps_letters or len(decoded.split()) < len(_SAMPLE.split()):
        raise MacftError(
            f"The tokenizer in {folder} turns {_SAMPLE!r} into {decoded!r}, so it would corrupt the data. transformers "
            f"loads it as a {type(tokenizer).__name__}: check tokenizer_class in its tokenizer_config.json."
        )

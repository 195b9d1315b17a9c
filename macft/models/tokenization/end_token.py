"""Some base models' tokenizers name a chat marker as the end token, though the model only ever ended documents."""

import re

import numpy as np

from macft.errors import MacftError
from macft.models.architecture import Architecture
from macft.models.hub import ModelFiles
from macft.models.tokenization.tokenizer import Tokenizer
from macft.models.weights.quantization import as_float32
from macft.models.weights.store import Weights

_CHAT_END = re.compile(r"im_end|eot|end_of_turn|turn\|>|<\|end\|>")
_DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")


def says_tuned(name: str) -> bool:
    return any(word in name.lower().rpartition("/")[2] for word in ("instruct", "chat", "-it"))


def learned_end(tokenizer: Tokenizer, files: ModelFiles, architecture: Architecture) -> int | None:
    """The token that ends a document, if the tokenizer's own end token is a marker that the model never learned."""
    if not _CHAT_END.search(tokenizer.eos_text) or says_tuned(files.plain_name):
        return None
    eos, generated = tokenizer.library.eos_token_id, tokenizer.generation_stops
    # config.json alone proves nothing: some tuned models that have no generation config list only the document's end.
    if generated and eos not in generated:
        return generated[0]
    usual = [tokenizer.encode([text])[0][0] for text in _DOCUMENT_ENDS if text in tokenizer.special_texts]
    others = [token for token in (*tokenizer.config_stops, *usual) if token != eos]
    is_named_base = re.search(r"[-_]base\b", files.plain_name.rpartition("/")[2], re.IGNORECASE)
    if others and (is_named_base if files.on_hub else _is_untrained(eos, tokenizer, files, architecture)):
        return others[0]
    return None


def _is_untrained(token: int, tokenizer: Tokenizer, files: ModelFiles, architecture: Architecture) -> bool:
    """A token that never occurred keeps an empty embedding, or drifts with all the others that never did."""
    markers = [ids[0] for ids in tokenizer.encode(sorted(tokenizer.special_texts)) if ids[0] != token]
    try:
        weights = Weights(files, architecture)
        name = f"{weights.architecture.embedding}.weight"
        tokens = np.array([token, *markers[:64]])
        rows = as_float32(weights.weight(name, tokens[tokens < architecture.vocab_size]))
    except MacftError:  # Whatever loads the weights will say what is wrong with them.
        return False
    size = np.linalg.norm(rows[0])
    return bool(size < 1e-6 or (np.linalg.norm(rows[1:] - rows[0], axis=1) < 0.01 * size).any())

"""Finding the end token that a base model has really learned.

Some base models' tokenizers name a chat marker as the end token, though the model only ever ended documents.
"""

import re

import numpy as np

from macft.errors import MacftError
from macft.models.hub import ModelFiles
from macft.models.spec import ModelSpec
from macft.models.tokenization.tokenizer import Tokenizer
from macft.models.weights.quantization import as_float32
from macft.models.weights.store import Weights

_END_OF_TURN = re.compile(r"im_end|eot|end_of_turn|turn\|>|<\|end\|>")
_DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
_MAX_MARKERS_COMPARED = 64
_EMPTY_NORM = 1e-6
# Two embeddings count as the same if their distance is under this share of their norm.
_SAME_EMBEDDING_DISTANCE = 0.01


def says_tuned(name: str) -> bool:
    """Tells whether a model's name says that it was tuned to chat."""
    last_part = name.lower().rpartition("/")[2]
    return any(word in last_part for word in ("instruct", "chat", "-it"))


def _says_base(name: str) -> bool:
    last_part = name.rpartition("/")[2]
    return re.search(r"[-_]base\b", last_part, re.IGNORECASE) is not None


def learned_end_token(tokenizer: Tokenizer, files: ModelFiles, spec: ModelSpec) -> int | None:
    """Returns the token that ends a document, if the tokenizer's end token is a marker that the model never learned."""
    if not _END_OF_TURN.search(tokenizer.eos_text) or says_tuned(files.plain_name):
        return None
    eos = tokenizer.library.eos_token_id
    # config.json alone proves nothing: some tuned models that have no generation config list only the document's end.
    generation_stops = tokenizer.generation_stops
    if generation_stops and eos not in generation_stops:
        return generation_stops[0]

    usual_ends = [tokenizer.encode([text])[0][0] for text in _DOCUMENT_ENDS if text in tokenizer.special_texts]
    candidates = [token for token in (*tokenizer.config_stops, *usual_ends) if token != eos]
    if not candidates:
        return None
    if files.on_hub:
        # Its weights may not be downloaded yet, so its name decides.
        return candidates[0] if _says_base(files.plain_name) else None
    return candidates[0] if _is_untrained(eos, tokenizer, files, spec) else None


def _is_untrained(token: int, tokenizer: Tokenizer, files: ModelFiles, spec: ModelSpec) -> bool:
    """Tells whether a token never occurred in training: its embedding is empty, or drifted along with another's."""
    encoded_markers = tokenizer.encode(sorted(tokenizer.special_texts))
    markers = [ids[0] for ids in encoded_markers if ids[0] != token]
    tokens = np.array([token, *markers[:_MAX_MARKERS_COMPARED]])
    tokens = tokens[tokens < spec.vocab_size]
    try:
        weights = Weights.from_files(files, spec)
        rows = as_float32(weights.weight(f"{weights.spec.embed_tokens}.weight", tokens))
    except MacftError:  # Whatever loads the weights will say what is wrong with them.
        return False
    norm = np.linalg.norm(rows[0])
    distances = np.linalg.norm(rows[1:] - rows[0], axis=1)
    return bool(norm < _EMPTY_NORM or (distances < _SAME_EMBEDDING_DISTANCE * norm).any())

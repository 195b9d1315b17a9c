"""Runs token ids through llama.cpp's library, since `llama-results` reads special tokens as plain text."""

import ctypes
import shutil
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import numpy as np


class _Parameters(ctypes.Structure):
    """Carries llama.cpp's default settings back to it unread. It is larger than any version's."""

    _fields_ = (("opaque", c_uint64 * 128),)


class _Batch(ctypes.Structure):
    """`llama_batch`. llama.cpp fills in the positions and the sequences that are left null."""

    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", c_void_p),
        ("pos", c_void_p),
        ("n_seq_id", c_void_p),
        ("seq_id", c_void_p),
        ("logits", POINTER(c_int8)),
    )


_LogCallback = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
_SILENCE = _LogCallback(lambda *_: None)
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "llama_log_set": (None, [_LogCallback, c_void_p]),
    "llama_model_default_params": (_Parameters, []),
    "llama_context_default_params": (_Parameters, []),
    "llama_model_load_from_file": (c_void_p, [c_char_p, _Parameters]),
    "llama_init_from_model": (c_void_p, [c_void_p, _Parameters]),
    "llama_set_n_threads": (None, [c_void_p, c_int32, c_int32]),
    "llama_get_memory": (c_void_p, [c_void_p]),
    "llama_memory_clear": (None, [c_void_p, c_bool]),
    "llama_decode": (c_int32, [c_void_p, _Batch]),
    "llama_get_logits": (POINTER(c_float), [c_void_p]),
    "llama_free": (None, [c_void_p]),
    "llama_model_free": (None, [c_void_p]),
}


@cache
def _library() -> ctypes.CDLL:
    """Loads the library that is installed with the programs on the PATH."""
    program = shutil.which("llama-quantize")
    assert program, "llama.cpp is not on the PATH"
    folder = Path(program).resolve().parent.parent / "lib"
    library = ctypes.CDLL(
        str(next(path for path in folder.iterdir() if path.name in ("libllama.so", "libllama.dylib")))
    )
    for name, (result, arguments) in _SIGNATURES.items():
        getattr(library, name).restype = result
        getattr(library, name).argtypes = arguments
    library.llama_log_set(_SILENCE, None)
    library.llama_backend_init()
    return library


class LlamaCppModel:
    """A GGUF file, loaded with llama.cpp's defaults and one thread."""

    def __init__(self, file: Path, vocab_size: int) -> None:
        library = _library()
        self._vocab_size = vocab_size
        self._model = library.llama_model_load_from_file(bytes(file), library.llama_model_default_params())
        assert self._model, f"llama.cpp cannot load {file}"
        self._context = library.llama_init_from_model(self._model, library.llama_context_default_params())
        library.llama_set_n_threads(self._context, 1, 1)

    def logits(self, token_ids: list[int], is_wanted: list[bool]) -> np.ndarray:
        """Returns the logits after the wanted tokens of one sequence: (wanted, vocab_size)."""
        library = _library()
        library.llama_memory_clear(library.llama_get_memory(self._context), True)
        count = len(token_ids)
        batch = _Batch(n_tokens=count, token=(c_int32 * count)(*token_ids), logits=(c_int8 * count)(*is_wanted))
        status = library.llama_decode(self._context, batch)
        assert status == 0, status
        return np.ctypeslib.as_array(library.llama_get_logits(self._context), (sum(is_wanted), self._vocab_size)).copy()

    def close(self) -> None:
        _library().llama_free(self._context)
        _library().llama_model_free(self._model)

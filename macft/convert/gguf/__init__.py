"""GGUF files, for llama.cpp and Ollama.

- `writer.py` writes a model or an adapter. It takes the header from `header.py`, the tokenizer from `vocabulary.py`,
  each tensor's name and order from `layout.py`, and its encoding from `tensor_types.py`.
- `families.py` says how llama.cpp runs each family of models.
- `reader.py` reads a file as llama.cpp does, and `check.py` compares that with the source.
- `file_names.py`, `destination.py` and `ollama.py` deal with the files around a model. They do not import the gguf
  library, which is slow to import.
"""

"""The PyTorch backend, for CUDA, MPS and the CPU. It runs transformers' models.

Start at `model_runner.py`. `model.py` and `blocks.py` put macft's `layers/` into the model that `builder.py` gets from
transformers. `resident.py` trains a model that is wholly in memory, and `tape.py` one that is streamed or split.
"""

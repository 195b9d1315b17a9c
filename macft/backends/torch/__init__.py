"""PyTorch on CUDA, MPS and the CPU, with the blocks of transformers."""

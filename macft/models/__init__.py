"""Base models as files: the Hub, configs, tokenizers and weights. NumPy only."""

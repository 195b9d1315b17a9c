"""Base models as files: the Hub, configs, tokenizers and weights. No framework is imported here, only NumPy."""

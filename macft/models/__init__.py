"""Models as files: the Hub, configs, weights, quantization and adapters. NumPy only."""

"""Loading a model's tokenizer, and encoding and decoding text with it."""

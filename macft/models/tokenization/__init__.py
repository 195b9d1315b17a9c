"""A model's tokenizer."""

"""Reads the images of rows and prompts, and prepares them for a model. Only `record` is needed to compute with them."""

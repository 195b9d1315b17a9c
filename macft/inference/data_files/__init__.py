"""Reads the texts and prompts of a data file, and writes a result for each of its rows."""

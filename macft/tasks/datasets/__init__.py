"""Turns a recipe into training and validation examples, for any task."""

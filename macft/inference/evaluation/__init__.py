"""Measures a model for `eval`, `compare`, validation and the report."""

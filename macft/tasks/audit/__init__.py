"""Finds the labels that are most likely wrong, from a tuned model's outputs and from probes that never saw them."""

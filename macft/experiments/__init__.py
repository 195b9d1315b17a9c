"""Whole runs: one from its recipe to its report, a sweep over settings, and a comparison of several."""

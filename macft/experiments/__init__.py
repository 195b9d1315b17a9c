"""Whole runs: one from start to report, several side by side, and a sweep."""

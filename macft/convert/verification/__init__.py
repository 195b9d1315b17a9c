"""Checking an export against its source. `verify.py` has the steps."""

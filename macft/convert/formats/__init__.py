"""The export formats, one to a file. `base.py` has their interface, and `registry.py` lists them."""

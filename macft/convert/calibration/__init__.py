"""The examples that a quantized export is calibrated on, and the others that it is checked on. See `examples.py`."""

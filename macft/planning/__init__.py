"""Hardware, the memory model, and the choice of settings."""

"""Weight streaming: for a model that does not fit in memory, each layer's weights are read from disk as it runs."""

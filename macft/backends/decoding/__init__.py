"""The parts of generation that both backends share: the KV cache's layout, and the random numbers for sampling."""

"""The host's side of generation, which both backends share: the KV cache's layout, and sampling."""

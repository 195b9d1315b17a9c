"""The fast path of generation on MLX, for a pass in which every row decodes from its slot in the KV cache."""

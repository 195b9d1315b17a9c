"""The vision towers on MLX. They are macft's own, since mlx-lm has none."""

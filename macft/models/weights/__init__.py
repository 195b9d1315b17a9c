"""A checkpoint's weights: reading them from files, other tools' layouts, and quantization."""

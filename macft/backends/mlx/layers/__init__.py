"""The modules that macft puts into mlx-lm's model: LoRA layers, attention, recurrences and the output head."""

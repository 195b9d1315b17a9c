"""The modules that macft puts into transformers' model: LoRA layers, attention and the output head."""

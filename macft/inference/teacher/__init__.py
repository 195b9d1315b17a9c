"""Runs a teacher for distillation: opening and planning it, its answers and top logits, and storing those."""

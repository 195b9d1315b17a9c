"""What is trained: LoRA, DoRA, whole blocks and new tokens' rows, and PEFT's and mlx-lm's files for them."""

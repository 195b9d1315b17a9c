"""What is trained (LoRA, DoRA, entire blocks and new tokens' rows), and PEFT's and mlx-lm's files for it."""

"""A vision-language model's tower and projector: their facts, their weights, and the tiles that they take."""

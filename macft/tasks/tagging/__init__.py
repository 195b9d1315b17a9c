"""What `tag` is made of: words and their tokens, windows, the head's tags, and reading tagged rows."""

"""What macft knows of each model family, beyond its config."""

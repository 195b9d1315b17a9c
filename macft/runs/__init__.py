"""A run as it is stored: its folder, its checkpoints, and the reading of runs that older releases wrote."""

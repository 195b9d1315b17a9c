"""A run as it is stored on disk: its folder, its checkpoints, and the rules for runs that older versions wrote."""

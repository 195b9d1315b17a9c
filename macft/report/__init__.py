"""What the user sees of a run: the progress bar, the HTML reports, the trackers' logs, and `macft doctor`."""

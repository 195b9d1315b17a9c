"""What the user sees of a run: the progress bar, the HTML reports, TensorBoard's logs, and `macft doctor`."""

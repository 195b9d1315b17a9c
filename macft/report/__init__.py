"""What the user sees: progress in the terminal, the HTML report, loggers and diagnoses."""

"""`macft questions`: a model writes questions and answers about documents, and those that pass the checks are kept."""

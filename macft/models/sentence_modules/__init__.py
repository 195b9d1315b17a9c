"""What sentence-transformers puts around a model to make one vector of a text, and the files that hold that."""

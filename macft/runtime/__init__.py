"""Runs a loaded model for training and inference: batching, pipeline parallelism and out-of-memory recovery."""

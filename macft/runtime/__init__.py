"""A loaded model: batching, pipeline parallelism and recovery from running out of memory."""

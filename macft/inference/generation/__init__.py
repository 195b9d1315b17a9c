"""Text generation, with continuous batching, chunked prefill, prefix caching and speculative decoding."""

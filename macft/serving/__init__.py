"""An HTTP server with OpenAI's routes."""

"""Using a model or adapter: generating, predicting, embedding and scoring."""

"""Uses a trained model or adapter: generation, classification, embeddings and evaluation."""

"""Answers requests with a trained model: the batcher, its replicas, and the HTTP front."""

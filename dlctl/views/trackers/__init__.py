"""Sends a run's settings and metrics to MLflow or Weights & Biases, for the setting `track`."""

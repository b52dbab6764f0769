"""Scores the model on data.eval, either on the workers or on a separate evaluator task."""

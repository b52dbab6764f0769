"""This package traces a run's step, and records when each tensor is allocated and freed."""

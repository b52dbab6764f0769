"""This package turns traces into an estimate. The tracing process starts in entry.py."""

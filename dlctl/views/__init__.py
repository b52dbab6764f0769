"""This package renders runs and memory reports as HTML pages, traces and TensorBoard files."""

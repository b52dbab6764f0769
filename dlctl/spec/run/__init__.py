"""This package holds the pydantic models of a run's settings, one module for each section."""

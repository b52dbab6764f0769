"""This package builds a run's settings from a run file or a script, and the command line."""

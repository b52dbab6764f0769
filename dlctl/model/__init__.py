"""This package builds the user's model and runs one step of it, in a single process."""

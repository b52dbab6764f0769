"""This package traces the first steps of a user's script, in a process of its own."""

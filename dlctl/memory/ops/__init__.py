"""This package intercepts torch's operators, and finds the memory and work of each call."""

"""The Python environment on a host: what a run needs, which torch to use, and installing it."""

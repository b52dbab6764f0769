"""This package decides which tasks a run starts, and each one's host, rank and device."""

"""This package has the host's side of running a user's script."""

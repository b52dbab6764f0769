"""Runs that continue without a terminal: spawning, taking over, attaching and status."""

"""What a run's tasks run, dlctl's own loop or the user's script, and what that leaves."""

"""Decides a run's course: events and time in, commands out. It touches no process or clock."""

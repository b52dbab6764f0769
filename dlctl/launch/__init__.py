"""Launches a run: it checks the settings, provisions the hosts, and supervises the tasks."""

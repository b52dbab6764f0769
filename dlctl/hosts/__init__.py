"""Gets hosts ready to run tasks, and talks to their agents. Start with provision.py."""

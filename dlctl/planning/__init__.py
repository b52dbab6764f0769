"""`dlctl plan`: measures a run on its hosts, and lists the ways to run it."""

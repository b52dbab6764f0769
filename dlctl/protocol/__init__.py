"""What the launcher, the agents and the tasks all rely on: messages, paths and file formats.

The launcher sends this package to a host as source, together with `agent`, so it may import only
the standard library.
"""

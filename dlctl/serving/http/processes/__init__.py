"""Further HTTP processes, which take connections off the server's main process.

Each parses and encodes its own clients' inference requests. The queue, the replicas and all other
routes stay in the main process.
"""

"""The SSH transports: paramiko by default, and the system's OpenSSH client where that is needed.

config.py and destination.py resolve a host's name. paramiko_client.py and openssh.py then log in,
and fallback.py decides when paramiko is not enough.
"""

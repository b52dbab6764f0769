"""Transports: byte streams to a command on this machine, or on a host over SSH."""

"""Transports: byte streams to a command here or over SSH, or straight to a peer's agent."""

"""The in-process server that each task holds."""

from dlctl.distributed.server import Server

__all__ = ["Server"]

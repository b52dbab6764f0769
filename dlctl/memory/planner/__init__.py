"""This package plans activation checkpointing and offloading for `cache.default: auto`."""

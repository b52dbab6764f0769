"""This package implements the `cache` setting: where activations wait for the backward pass.

The mode `device` keeps them, `host` offloads them to host RAM (activation offload), and `none`
recomputes them (activation checkpointing, also called gradient checkpointing).
"""

"""This package reads and writes the run folder and its events. It does not import torch."""

"""A fork server that imports this module trains with DDP, as GPUs and large models do."""

from dlctl.training.strategies import all_reduce

all_reduce.fits_one_buffer = lambda parameters: False

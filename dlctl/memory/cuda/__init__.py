"""This package emulates CUDA's kernels, autocast and allocator on a machine with no GPU."""

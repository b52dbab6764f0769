"""Finds free GPUs on shared hosts, and waits in line for them: `--gpus`, `--wait` and `ps`."""

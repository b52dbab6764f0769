"""This package connects tasks with torch.distributed: the server, groups and collectives."""

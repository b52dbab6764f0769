"""Trains a model whose weights, gradients and optimizer state are split among workers (FSDP2)."""

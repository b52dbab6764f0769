"""How a task writes checkpoints, copies them between hosts and loads them."""

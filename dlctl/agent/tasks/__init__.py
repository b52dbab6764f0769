"""Forks the tasks on a host, monitors them, and kills them."""

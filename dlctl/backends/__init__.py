"""The ways to get hosts and run commands on them: SSH, Slurm, this machine, and peers.

base.py has the interface. To add a backend, subclass `Backend` in a new file, and list the class in
`BACKENDS` in connector.py.
"""

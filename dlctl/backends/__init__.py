"""The ways to get hosts and run commands on them: SSH, and this machine.

base.py has the interface. To add a backend, subclass `Backend` in a new file, and list the class in
`BACKENDS` in connector.py.
"""

"""The supervisor, which detects failures in a run and restarts its tasks.

driver.py does all the I/O. The other modules touch no process, file or clock: they take events and
the time, and return commands, so tests can simulate any fault.
"""

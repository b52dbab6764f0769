"""Failover: the hosts supervise a run while the launcher is away, and hand it back afterwards.

protocol/failover.py describes the journal, and quorum.py has the rules that keep supervisors apart.
"""

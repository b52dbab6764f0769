"""What every task has, whatever its role: its peers, a heartbeat and reports to the launcher."""

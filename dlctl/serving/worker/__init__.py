"""What runs inside a replica. Only this part of serving imports torch."""

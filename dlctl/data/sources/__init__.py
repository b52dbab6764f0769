"""Data sets that dlctl makes itself, from files or around the user's own."""

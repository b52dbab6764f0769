"""Parameter averaging: workers train alone for a round, and then average their changes."""

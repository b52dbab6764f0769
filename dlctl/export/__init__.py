"""`dlctl export`: writes a run's weights as a folder that other tools load."""

"""`dlctl sweep`: trains every combination of some settings, as many at once as the hosts allow."""

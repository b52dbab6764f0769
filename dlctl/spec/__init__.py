"""This package holds the settings that users write, and reads them. It imports no torch."""

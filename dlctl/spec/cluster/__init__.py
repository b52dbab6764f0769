"""This package holds the cluster spec, and converts it from and to other tools' formats."""

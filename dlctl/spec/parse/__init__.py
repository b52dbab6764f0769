"""This package parses YAML, JSON and TOML, and reports each error with its file and line."""

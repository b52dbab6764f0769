"""The command line. Each command has one file, which parses, calls and prints."""

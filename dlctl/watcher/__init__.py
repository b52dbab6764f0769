"""The watcher runs inside a user's script, and reports its steps and collectives."""

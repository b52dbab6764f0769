"""Copies files to and from hosts: which files to ship, their manifests, and the transfers."""

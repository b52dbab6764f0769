"""Finds out what hardware and packages a host has, without importing torch."""

"""Coded polynomial maps."""

"""Promotion of persisted matrices."""

"""Finishing on any k of n blocks."""

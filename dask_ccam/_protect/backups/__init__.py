"""Copies and parity for the results that would be dear to make again."""

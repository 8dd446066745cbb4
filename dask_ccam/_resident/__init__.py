"""Data that stays on the workers with redundancy."""

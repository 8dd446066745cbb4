"""`protect()`: rescue for whole jobs, with their writes and shuffles."""

"""The handles of resident data, and their lazy arrays."""

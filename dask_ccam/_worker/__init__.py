"""The plugin's agent on each worker."""

"""The only code that changes Dask's private state or calls its private methods."""

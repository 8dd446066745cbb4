"""The public functions, as they run on the client."""

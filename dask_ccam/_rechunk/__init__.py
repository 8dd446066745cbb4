"""The coded rechunk."""

"""Code a persisted matrix that a loop multiplies again and again, and use that when its holders lag."""

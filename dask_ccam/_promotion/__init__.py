"""Code a persisted matrix that a loop multiplies again and again, so that any k of n workers answer."""

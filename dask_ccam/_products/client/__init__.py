"""Recognise a product, plan it, and build its layer."""

"""A snapshot as text, HTML, a dashboard page and metrics."""

"""Which workers are healthy, slow or unresponsive."""

"""Which tasks may run twice: what they are, and what they are declared to be."""

"""Which tasks may run twice: what they are, what they are declared to be, and what they were seen to do."""

"""Getting the work that a straggler holds up done elsewhere."""

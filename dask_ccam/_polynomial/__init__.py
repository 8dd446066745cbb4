"""`map_blocks`: a polynomial of each block, which waits for no s tasks of a group."""

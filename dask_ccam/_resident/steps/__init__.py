"""Steps without a graph: the client asks the workers that hold the blocks, and takes the first answers."""

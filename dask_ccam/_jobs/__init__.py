"""Every job gets a name, an estimate of the waiting that it was spared, and word of a long wait."""

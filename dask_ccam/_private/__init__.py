"""Products of matrices that the workers may not see."""

"""What to compute: products, their plans and their task graphs."""

"""Give a product's blocks their parities, and stream large products."""

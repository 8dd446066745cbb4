"""Which tasks may run twice, and the permits that keep two attempts of the others apart."""

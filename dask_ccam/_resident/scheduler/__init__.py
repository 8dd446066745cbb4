"""Where resident blocks are, their repair, and the races that read them."""

class InaccurateDecode(ArithmeticError):
    """The guard cannot vouch for a decoded block. Use more coded blocks, or recompute it."""

"""What the benchmarks share: clusters, faults and timing."""

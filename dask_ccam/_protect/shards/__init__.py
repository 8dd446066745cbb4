"""The workers' end of a shuffle that keeps its shards. The scheduler's is in `shuffles`."""

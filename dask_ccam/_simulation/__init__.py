"""A discrete-event model of one product on a cluster with stragglers, steered by the library's policies."""

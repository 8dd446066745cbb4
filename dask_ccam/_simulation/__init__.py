"""A discrete-event model of one product on a cluster with stragglers, steered by the library's policies.

scenario    the cluster, the product and the faults
sky         which worker straggles when, in one job
machines    workers that fetch and compute, and the clock
job         groups of blocks: what runs where, and when it is done
remedies    Spark's speculation and the library's rescue
strategies  what is compared, and the groups and parities that each gets
study       many jobs, and their statistics
display     the table and the plot
"""

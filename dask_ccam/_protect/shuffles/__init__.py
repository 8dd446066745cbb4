"""Keep a peer-to-peer shuffle from waiting for a straggler, and from starting over when a worker leaves.

Dask pushes each shard once, to the worker that is to unpack it. Here the sender also keeps it on disk. So a
receiver's *share* can be given up at any time: its heir fetches that share from the senders. What a lost
sender had kept is sent again. Where no shards are kept, the shuffle restarts without the straggler.
"""

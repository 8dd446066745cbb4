"""Matrix products: recognised and planned on the client, coded and streamed on the scheduler."""

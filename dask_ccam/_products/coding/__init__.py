"""A group's coded tasks, which the client and the scheduler both build."""

"""Run unknown code a second time, in a child process in which it can have no effect."""

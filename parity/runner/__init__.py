"""The host's side of running: worker processes, and the pool that keeps them."""

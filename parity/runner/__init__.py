"""The host's side of running: worker processes, and the lab that keeps them."""

"""A worker as one rank of several."""

"""Training and resume checks: which there are, and how one is run."""

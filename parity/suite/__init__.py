"""The shipped device tests, which `parity run` runs."""

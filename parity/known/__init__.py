"""Known failures: a vendor's own file, and the bugs of Paddle's CPU kernels that ship in `paddle/`."""

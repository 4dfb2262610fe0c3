"""The suite's own power: the planted faults that it catches, and the honest implementations that it leaves alone."""

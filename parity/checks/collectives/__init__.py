"""The checks of the collective library."""

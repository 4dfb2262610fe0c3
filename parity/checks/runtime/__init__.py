"""The checks of a device's runtime, and of its further cards."""

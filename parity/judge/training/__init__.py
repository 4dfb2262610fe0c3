"""Judging a training run: step by step from the device's own state, and as a whole curve."""

"""Paddle on the CPU in float64: the truth for a training step, and how far honest rounding can move it."""

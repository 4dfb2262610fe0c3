"""Measuring what a device does with numbers, by calls whose results give it away."""

"""Checks of generated programs."""

"""Budgets and verdicts: how far from the truth honest rounding may land. NumPy only."""

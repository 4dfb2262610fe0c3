"""Checks: each runs a case on workers, has it judged, and gives an outcome."""

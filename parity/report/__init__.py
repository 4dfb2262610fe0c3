"""Telling people and programs what a run found."""

"""Graphs in Paddle 3's IR, opened up: Paddle runs one in a single call, and shows none of the values inside it."""

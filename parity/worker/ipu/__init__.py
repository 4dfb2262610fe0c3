"""Graphcore's IPU: Paddle compiles a whole program for it, and one call runs forward, backward and update."""

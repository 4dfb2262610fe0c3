"""Checking an exported model through Paddle's predictor."""

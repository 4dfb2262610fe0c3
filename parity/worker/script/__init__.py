"""What `parity watch` puts into the process of a user's script, once that has imported Paddle."""

"""Finding the statement of a user's model at which Paddle itself first goes wrong."""

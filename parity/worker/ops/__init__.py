"""Running ops: the batch protocol, the modes, and calls for the ops that are no single API call."""

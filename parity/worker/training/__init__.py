"""Training inside a worker: one loop over a driver per mode, and the float64 reference that checks it."""

"""Whether a run's loss curve stays within the noise of some reference runs."""

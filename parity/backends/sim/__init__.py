"""`sim`: a real Paddle plug-in device that computes on the CPU, and takes planted faults."""

"""Where cases run. A backend is data: what to set before Paddle is imported, and what the device supports."""

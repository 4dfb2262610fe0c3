"""What the host and a worker say to each other. Both sides import this, so it needs only NumPy and Python 3.8."""

# A message can be decoded only once its class is defined, so all of them are imported together.
from parity.protocol import collectives, devices, inference, ops, recording, requests, runtime, training

__all__ = ["collectives", "devices", "inference", "ops", "recording", "requests", "runtime", "training"]

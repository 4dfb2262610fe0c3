"""Exported models: through Paddle's predictor on a device, and op by op on the reference."""

"""A double of the native half of Paddle's IPU support, so that its real Python half runs on any build."""

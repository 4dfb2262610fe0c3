"""What runs inside a worker process: the only code that imports Paddle. It needs only NumPy, and Python 3.8."""

"""paddle-parity: does a PaddlePaddle device compute what the CPU does?"""

__version__ = "0.3.0"

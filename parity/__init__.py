"""paddle-parity: does a PaddlePaddle device compute what the CPU does?"""

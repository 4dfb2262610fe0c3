"""PyTorch's CPU kernels as an honest implementation. `apis` and `batch` run in PyTorch's own interpreter."""

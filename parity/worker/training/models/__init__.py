"""The Paddle side of the shipped workloads. `parity.cases.workloads` declares them."""

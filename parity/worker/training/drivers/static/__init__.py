"""Static mode: programs are built once, and an executor runs them."""

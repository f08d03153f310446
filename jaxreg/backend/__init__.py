"""All that differs between running at once, on NumPy arrays, and compiled, on JAX's."""

"""Fits and inference for data that arrive in batches, in memory that does not grow with them."""

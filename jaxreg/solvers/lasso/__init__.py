"""Minimising with an L1 penalty: proximal Newton steps, which give exact zeros."""

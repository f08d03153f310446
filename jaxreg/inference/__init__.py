"""Standard errors, tests and influence, for one fit and its data."""

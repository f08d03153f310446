"""What follows a fit: standard errors, tests, influence and metrics."""

"""Solving a batch of problems with one logit, from the optimum of one that they all resemble."""

"""The three fitters, prediction, input checks and the result of a fit."""

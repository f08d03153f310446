"""The metrics behind :mod:`jaxreg.metrics`, by the kind of prediction that they judge."""
